#include "python/py_work.h"

#include <structmember.h>

#include "python/py_queue.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

// Never freed: by the time static objects are destroyed, Python has gone.
PyTypeObject *future_type, *work_type;
PyObject *set_result, *no_arguments;
Py_ssize_t call_offset;

// A work's `_call`, which is null or None unless it has yet to settle.
PyObject*& call_slot(nb::handle work) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(work.ptr()) + call_offset);
}

bool is_pending(nb::handle work) { return call_slot(work) && call_slot(work) != Py_None; }

nb::object call_with(PyObject* function, const auto&... arguments) {
  PyObject* const values[] = {arguments.ptr()...};
  return result_of(PyObject_Vectorcall, function, +values, std::size(values), nullptr);
}

bool is_done(nb::handle work) { return call_method(work, NAME(done)).is(Py_True); }

// None, or pairs of a function and its context. The future may give its own list, which removing one would change.
nb::object callbacks_of(nb::handle work) {
  const nb::object callbacks = attribute(work, NAME(_callbacks));
  return callbacks.is_none() ? callbacks : result_of(PySequence_Tuple, callbacks.ptr());
}

bool has_succeeded(const CompletionHandle& call) {
  return call.completion->state() == Completion::kSucceeded && !call.cancelled;
}

// Null if the call has an error instead, which is for Python to make. Computing one runs Python, and so may cancel it.
nb::object result_of_success(nb::handle handle) {
  CompletionHandle& call = completion_of(handle);
  if (!has_succeeded(call) || !call.clean_up()) return {};
  if (!(call.flags & kComputed)) return call.result;
  try {
    const nb::object result = call_with(call.result.ptr(), call.blobs());
    return has_succeeded(call) ? result : nb::object();
  } catch (const nb::python_error& error) {
    // An error that does not come again was a signal handler's.
    if (!error.matches(PyExc_Exception) || nb::object(call_method(handle, NAME(outcome))[1]).is_none()) throw;
    return {};
  }
}

// No Python runs from the moment that the outcome is final until the future has it.
void end(nb::handle work, PyObject* setter, nb::handle outcome) {
  const nb::object handle = nb::steal(std::exchange(call_slot(work), nullptr));
  CompletionHandle& call = completion_of(handle);
  call.commit();
  if (setter == set_result && call.finds_counts()) work.attr(NAME(counts)) = call.counts();
  if (setter) call_with(setter, work, outcome);
  call.release();
}

// Within this turn of the loop: by the next, a task might be cancelled and drop its message.
void call_back(nb::handle work, nb::handle callbacks) {
  std::optional<nb::python_error> interrupt;
  for (nb::handle each : callbacks) {
    const nb::object function = each[0], context = each[1];
    if (interrupt) {
      work.attr(NAME(add_done_callback))(function, nb::arg("context") = context);
      continue;
    }
    try {
      call_method(context, NAME(run), function, work);
    } catch (nb::python_error& error) {
      interrupt.emplace(std::move(error));
    }
    if (interrupt && interrupt->matches(PyExc_Exception)) {
      call_method(work, NAME(_report), interrupt->value());
      interrupt.reset();
    }
  }
  if (interrupt) throw std::move(*interrupt);
}

// Settles the works at the front of the queue, up to this one, for as long as that needs nothing of the loop.
void settle_up_to(nb::handle awaited, CompletionQueueHandle& queue) {
  while (is_pending(awaited)) {
    const nb::object first = nb::borrow(static_cast<PyObject*>(queue.queue->peek()));
    if (!first.is_valid() || !is_work(first) || !is_pending(first)) return;
    if (is_done(first) || !callbacks_of(first).is_none()) return;
    const nb::object result = result_of_success(nb::borrow(call_slot(first)));
    if (!result.is_valid() || queue.queue->peek() != first.ptr() || !is_pending(first)) return;
    queue.take();
    end(first, set_result, result);
  }
}

// Most answers come in less time than a turn of the loop would take, so the task first looks for this one itself.
void try_to_finish(nb::handle work) {
  const nb::object handle = nb::borrow(call_slot(work));
  CompletionHandle& call = completion_of(handle);
  if (call.completion.inherited() || call.thread != PyThread_get_thread_ident()) return;
  CompletionQueueHandle& queue = *nb::inst_ptr<CompletionQueueHandle>(call.queue);
  const Seconds stop = queue.next_turn(call.pacing());
  if (now() >= stop) return;
  if (!call.completion->ended()) {
    if (call.call->offloaded) call.group()->note_visit();
    queue.may_spin &= call.poll(queue.may_spin, stop);
    // Polling has taken a lease, which would hold the calls up if the loop no longer attended to the group.
    if (call.group()->busy() && call.group()->leased_until()) queue.attend(call.group());
  }
  if (!call.completion->ended()) return;
  try {
    check_signals();  // or one that came meanwhile would raise in the caller, before that has its message
    settle_up_to(work, queue);
  } catch (const nb::python_error&) {
    if (call.takes_a_message()) call.cancel();
    throw;
  }
}

PyObject* await(PyObject* work) {
  if (is_work(work) && is_pending(work) && !as_python_error([&] { try_to_finish(work); })) return nullptr;
  return future_type->tp_as_async->am_await(work);
}

PyTypeObject* as_type(nb::object type) { return reinterpret_cast<PyTypeObject*>(type.release().ptr()); }

void set_work_type(nb::object type) {
  call_offset = reinterpret_cast<PyMemberDescrObject*>(nb::object(type.attr("_call")).ptr())->d_member->offset;
  set_result = nb::object(type.attr("set_result")).release().ptr();
  work_type = as_type(std::move(type));
}

}  // namespace

nb::object new_work(nb::handle keywords) {
  nb::object work = result_of(work_type->tp_new, work_type, no_arguments, nullptr);
  if (into_python(work_type->tp_init, work.ptr(), no_arguments, keywords.ptr()) < 0) throw nb::python_error();
  return work;
}

void give_result(nb::handle work, nb::handle result) { call_with(set_result, work, result); }

void give_call(nb::handle work, nb::handle handle, nb::handle queue) {
  CompletionHandle& call = completion_of(handle);
  call_slot(work) = handle.inc_ref().ptr();
  call.queue = nb::borrow(queue);
  call.thread = PyThread_get_thread_ident();
  call.report_to(Completion::kSucceeded, queue, work);
}

bool is_work(nb::handle entry) { return Py_IS_TYPE(entry.ptr(), work_type); }

void settle(nb::handle work) {
  while (is_pending(work)) {
    const nb::object handle = nb::borrow(call_slot(work));
    CompletionHandle& call = completion_of(handle);
    if (!call.completion->ended())
      return call.report_to(Completion::kSucceeded, call.queue, work);  // it is putting its message back
    if (is_done(work)) return end(work, nullptr, {});
    const bool was_cancelled = call.cancelled;
    nb::object setter = nb::borrow(set_result), outcome = result_of_success(handle);
    if (!outcome.is_valid() && call.cancelled == was_cancelled) {
      const nb::object ending = call_method(work, NAME(_ending), handle);
      setter = ending[0];
      outcome = ending[1];
    }
    if (call.cancelled != was_cancelled || !is_pending(work)) continue;  // by a signal's handler
    const nb::object callbacks = callbacks_of(work);
    if (callbacks.is_none()) return end(work, setter.ptr(), outcome);
    for (nb::handle each : callbacks) call_method(work, NAME(remove_done_callback), nb::object(each[0]));
    end(work, setter.ptr(), outcome);
    return call_back(work, callbacks);
  }
}

void bind_work(nb::module_& module) {
  future_type = as_type(nb::module_::import_("_asyncio").attr("Future"));
  no_arguments = PyTuple_New(0);
  PyType_Slot slots[] = {{Py_am_await, reinterpret_cast<void*>(await)}, {}};
  PyType_Spec spec{"aiocoll._engine.native.Future", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  module.attr("Future") = result_of(PyType_FromSpecWithBases, &spec, reinterpret_cast<PyObject*>(future_type));
  module.def("set_work_type", set_work_type);
}

}  // namespace aiocoll
