#include "python/starter.h"

namespace nb = nanobind;

namespace aiocoll {

void Starter::give_futures(nb::object type) {
  set_result_ = type.attr("set_result");
  running_loop_ = nb::module_::import_("asyncio").attr("_get_running_loop");
  future_type_ = std::move(type);
}

nb::object Starter::start(nb::handle calls, nb::handle program, nb::handle source, nb::handle target, int flags,
                          Seconds timeout, nb::handle result) {
  const CallHandle& call = nb::cast<const CallHandle&>(program[0]);
  // For an offloaded call `source` is the operation, which says where it is to go and what the engine swaps first.
  auto* backend = call.call->offloaded ? nb::cast<BackendQueueHandle*>(source.attr("queue")) : nullptr;
  nb::object operation = backend ? nb::weakref(source) : nb::object();
  Attempt attempt(*this, calls);
  append_arrays(attempt.op().in, backend ? source.attr("source") : source, false);
  if (!append_arrays(attempt.op().out, backend ? source.attr("target") : target, true)) {
    throw std::invalid_argument("the arrays do not fit the call");
  }
  nb::object why_closed;
  try {
    if (backend) attempt.op().backend = backend->queue.get();
    const uint64_t id = attempt.start(call, flags, timeout);
    if (backend) backend->entries.emplace(id, operation.release().ptr());
  } catch (const Closed& closed) {
    why_closed = nb::str(closed.what());
  }
  if (why_closed.is_valid()) return call_method(calls, NAME(_on_closed), program, why_closed);
  // Python runs before the caller has the result, and if that is interrupted a receive must be undone.
  if (call.call->kind != Call::kReceive && !(flags & kComputed)) {
    if (nb::object given = attempt.result_on_the_spot(result); given.is_valid()) return given;
  }
  return attempt.hand_over(program, source, target, flags, result);
}

int Starter::traverse(visitproc visit, void* arg) const {
  if (!spare_) return 0;
  for (const nb::object* each : {&spare_->waiter, &spare_->loop, &spare_->keywords}) Py_VISIT(each->ptr());
  return 0;
}

Starter::Attempt::Attempt(Starter& starter, nb::handle calls)
    : starter_(starter), calls_(calls), scratch_(starter.spare_) {
  if (starter.future_type_.is_valid()) find_loop();
  if (scratch_->op) {
    scratch_->op->renew();
  } else {
    scratch_->op = std::make_unique<Op>();
    scratch_->op->completion = scratch_->completion = std::make_shared<Completion>();
  }
}

// A loop runs each callback in a context. So it still runs if this thread has neither entered nor left one since.
void Starter::Attempt::find_loop() {
  const PyThreadState& thread = *PyThreadState_Get();
  const std::pair step(thread.id, thread.context_ver);
  if (scratch_->queue && scratch_->step == step) return;
  if (!scratch_->queue || !result_of(PyObject_CallNoArgs, starter_.running_loop_.ptr()).is(scratch_->loop)) {
    scratch_->queue = nullptr;
    scratch_->waiter = call_method(calls_, NAME(_loop_waiter));
    scratch_->keywords = nb::dict();
    scratch_->keywords[NAME(loop)] = scratch_->loop = scratch_->waiter.attr(NAME(loop));
    scratch_->queue = nb::cast<CompletionQueueHandle*>(scratch_->waiter.attr(NAME(queue)));
  }
  scratch_->step = step;
}

uint64_t Starter::Attempt::start(const CallHandle& call, int flags, Seconds timeout) {
  std::unique_ptr<Op> op = std::move(scratch_->op);
  op->started = now();
  op->in_place = flags & kInPlace;
  op->snapshot = flags & kSnapshot;
  if (flags & kHeld) op->phase = Op::Phase::kHeld;
  op->call = call.call;
  if (op->input().size() < op->call->in_bytes || op->out.size() < op->call->out_bytes) {
    throw std::invalid_argument("the arrays do not fit the call");
  }
  id_ = op->id = ++last_id;
  op->label = op->call->label;
  op->peer = op->call->peer;
  find_site(op->site);
  op->timeout = timeout;
  scratch_->op = starter_.group_.group->start(std::move(op));
  return id_;
}

nb::object Starter::Attempt::result_on_the_spot(nb::handle result) {
  if (!scratch_->op) return {};
  // A receive can be undone only until its result is handed over, so a signal that came meanwhile raises first.
  if (op().call->kind == Call::kReceive && into_python(PyErr_CheckSignals) < 0)
    return interrupt_.emplace(), nb::object();
  if (starter_.gives_values_) return nb::borrow(result);
  if (!scratch_->queue) return {};
  if (scratch_->queue->turn_is_due(op().ended)) {  // until which a receive can still be cancelled, and undone
    return op().call->revocable() ? nb::object() : call_method(scratch_->waiter, NAME(give_next_turn), result);
  }
  auto* type = reinterpret_cast<PyTypeObject*>(starter_.future_type_.ptr());
  PyObject* const no_arguments = starter_.no_arguments_.ptr();
  nb::object future = result_of(type->tp_new, type, no_arguments, nullptr);
  if (into_python(type->tp_init, future.ptr(), no_arguments, scratch_->keywords.ptr()) < 0) throw nb::python_error();
  PyObject* const arguments[] = {future.ptr(), result.ptr()};
  result_of(PyObject_Vectorcall, starter_.set_result_.ptr(), +arguments, 2, nullptr);
  return future;
}

nb::object Starter::Attempt::hand_over(nb::handle program, nb::handle source, nb::handle target, int flags,
                                       nb::handle result) {
  const nb::object handle = starter_.completion_type_(starter_.dispatcher_, program, source, target, flags, result);
  CompletionHandle& completion = nb::cast<CompletionHandle&>(handle);
  if (!scratch_->op) {
    completion.adopt(starter_.group_, id_, std::move(scratch_->completion));
  } else {  // it has succeeded, and is needed only if that can be undone
    completion.adopt(starter_.group_, id_, completion.completion.get());
    completion.completion->end(Completion::kSucceeded, op().call->revocable() ? std::move(scratch_->op) : nullptr);
  }
  if (interrupt_) throw std::move(*interrupt_);
  return call_method(calls_, NAME(_hand_over), handle);
}

}  // namespace aiocoll
