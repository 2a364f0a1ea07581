#include "python/py_completion.h"

#include <nanobind/stl/vector.h>

namespace nb = nanobind;

namespace aiocoll {
namespace {

constexpr Seconds kLongestCancel = 6;  // more than a backend may take to let go of an aborted call
constexpr int kMostTries = 3;          // of an entry that raises. What a signal's handler raised does not come again.

CompletionHandle& handle_of(nb::handle completion) { return nb::cast<CompletionHandle&>(completion); }

Completion::State least_state(bool or_launch) { return or_launch ? Completion::kLaunched : Completion::kSucceeded; }

bool wait(CompletionHandle& self, Seconds time, bool or_launch) {
  Completion& completion = *self.completion.get();
  const Completion::State least = least_state(or_launch);
  return completion.state() >= least || (time > 0 && without_gil([&] { return completion.wait(least, time); }));
}

// All are cancelled before any is waited for, so that the messages which they put back keep their order. No signal
// ends the wait: the caller is about to get its arrays back.
void give_up(const std::vector<nb::object>& completions) {
  for (nb::handle each : completions) handle_of(each).cancel();
  const Seconds deadline = now() + kLongestCancel;
  for (nb::handle each : completions) {
    CompletionHandle& handle = handle_of(each);
    if (handle.started() && wait(handle, deadline - now(), false)) handle.clean_up();
  }
  for (nb::handle each : completions) call_method(each, NAME(abandon));
}

nb::object adopt_entry(CompletionQueue::Entry entry) { return nb::steal(static_cast<PyObject*>(entry)); }

// Calls the first entry, and says whether there was one.
bool run_first(CompletionQueueHandle& self) {
  nb::object entry = adopt_entry(self.queue->pop());
  if (!entry.is_valid()) return false;
  const int tries = std::exchange(self.failures, 0) + 1;
  if (nb::steal(into_python(PyObject_CallNoArgs, entry.ptr())).is_valid()) return true;
  if (tries < kMostTries || !PyErr_ExceptionMatches(PyExc_Exception)) {
    self.failures = tries;
    self.queue->put_back(entry.release().ptr());
  }
  throw nb::python_error();
}

void run(CompletionQueueHandle& self) {
  const size_t waiting = self.queue->size();
  size_t count = 0;
  self.turned = now();
  self.run_requested = false;
  self.running = true;
  const auto finish = [&](void*) {
    self.running = false;
    if (!self.queue.inherited()) self.queue->rearm(count || waiting);  // a task that an entry woke may have forked
  };
  const std::unique_ptr<void, decltype(finish)> at_the_end(&self, finish);
  // Entries that come meanwhile run too, until the loop's other tasks are due a turn.
  while ((count < waiting || !self.turn_is_due(now())) && run_first(self)) ++count;
}

void run_soon(nb::pointer_and_handle<CompletionQueueHandle> self, nb::object entry, nb::handle loop) {
  self.p->queue->push(entry.release().ptr(), self.p->running);
  if (self.p->running || self.p->run_requested) return;  // many runs in one turn of the loop would starve other tasks
  call_method(loop, NAME(call_soon), attribute(self.h, NAME(run)));
  self.p->run_requested = true;
}

nb::object take(CompletionQueueHandle& self, Seconds time) {
  CompletionQueue& queue = *self.queue.get();
  if (time > 0 && !queue.size()) without_gil([&] { return queue.wait(time), true; });
  const nb::object entry = adopt_entry(queue.pop());
  return entry.is_valid() ? entry : nb::none();
}

}  // namespace

CompletionQueueHandle::~CompletionQueueHandle() {
  if (queue.inherited()) return;
  queue->close();
  while (adopt_entry(queue->pop()).is_valid()) continue;
}

CompletionHandle::CompletionHandle(nb::object dispatcher, nb::object program, nb::object source, nb::object target,
                                   int flags, nb::object result)
    : dispatcher(dispatcher), program(program), source(source), target(target), result(result), flags(flags) {}

// A queue holds a call until it has ended, so one goes sooner only with the interpreter, or after a backend has ignored
// its abort. The arrays must then stay.
CompletionHandle::~CompletionHandle() {
  if (!started() || (!completion.inherited() && completion->ended())) return;
  source.release();
  target.release();
  new Pins(std::move(pins));
}

void CompletionHandle::adopt(const GroupHandle& group, uint64_t id, std::shared_ptr<Completion> started) {
  group_.emplace(group);
  id_ = id;
  completion = Owned(std::move(started));
}

void CompletionHandle::cancel() {
  if (committed) return;
  cancelled = true;
  if (!started()) return;
  if (completion->can_reopen() && blobs_.is_valid() && call().cargo == Call::kState) {
    completion->op()->blobs[0] = copy_blob(blobs_[nb::int_(0)]);
  }
  blobs_.reset();
  group_->group->cancel(id_, completion.get());
}

void CompletionHandle::resume() {
  if (started()) group_->group->resume(id_);
}

bool CompletionHandle::commit() { return committed = completion->ended(); }

bool CompletionHandle::clean_up() {
  const Completion::State state = completion->state();
  const bool given_up = state == Completion::kWithdrawn || state == Completion::kExpired;
  if (given_up && started() && !std::exchange(rematched_, true) && call().peer >= 0) group_->group->rematch(call());
  return pins.release();
}

void CompletionHandle::release() {
  if (!commit()) throw std::logic_error("the call has not ended");
  clean_up();
  if (completion->op()) completion->op()->blobs.clear();
  blobs_.reset();
  source = target = result = nb::none();
}

void CompletionHandle::release_to_stream() {
  if (!call().offloaded) throw std::logic_error("the engine itself uses the arrays");
  target = result = nb::none();
}

nb::object CompletionHandle::blobs() {
  if (blobs_.is_valid()) return blobs_;
  nb::dict blobs;
  if (Op* op = completion->ended() ? completion->op() : nullptr) {
    for (auto& [index, blob] : op->blobs) {
      blobs[nb::int_(index)] = op->call->cargo == Call::kState
                                   ? adopt_blob(std::move(blob))
                                   : result_of(PyBytes_FromStringAndSize, blob.data(), blob.size());
    }
  }
  return blobs_ = blobs;
}

constinit thread_local CallGuard* CallGuard::innermost_ = nullptr;

void CallGuard::pass_on() const {
  for (nb::handle each : owned_) {
    if (handle_of(each).detached) own(each);
  }
}

void CallGuard::own(nb::handle completion) {
  if (innermost_) innermost_->owned_.push_back(nb::borrow(completion));
}

void CallGuard::fail() { give_up(std::exchange(owned_, {})); }

void bind_completion(nb::module_& module) {
  using Queue = CompletionQueueHandle;
  nb::class_<Queue>(module, "CompletionQueue")
      .def(nb::init())
      .def("fileno", [](Queue& self) { return self.queue->fd(); })
      .def("close", [](Queue& self) { self.queue->close(); })
      .def("put", [](Queue& self, nb::object entry) { self.queue->push(entry.release().ptr()); })
      .def("run_soon", run_soon)
      .def("run", run)
      .def("take", take)
      .def("turn_is_due", [](Queue& self) { return self.turn_is_due(now()); });

  nb::class_<Pins>(module, "Pins")
      .def(nb::init())
      .def("add_buffer", &Pins::add_buffer)
      .def("add_storage", &Pins::add_storage);

  using Handle = CompletionHandle;
  nb::class_<Handle>(module, "Completion")
      .def(
          "__init__",
          [](nb::pointer_and_handle<Handle> self, nb::object dispatcher, nb::object program, nb::object source,
             nb::object target, int flags, nb::object result) {
            new (self.p) Handle(dispatcher, program, source, target, flags, result);
            CallGuard::own(self.h);
          },
          nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg().none())
      .def_ro("dispatcher", &Handle::dispatcher)
      .def_ro("program", &Handle::program)
      .def_ro("source", &Handle::source)
      .def_ro("target", &Handle::target)
      .def_ro("flags", &Handle::flags)
      .def_ro("result", &Handle::result)
      .def_ro("pins", &Handle::pins)
      .def_ro("cancelled", &Handle::cancelled)
      .def_ro("committed", &Handle::committed)
      .def_prop_ro("state", [](Handle& self) { return self.completion->state(); })
      .def_prop_ro("ended", [](Handle& self) { return self.completion->ended(); })
      .def_prop_ro("succeeded", [](Handle& self) { return self.completion->state() == Completion::kSucceeded; })
      .def_prop_ro("takes_a_message", &Handle::takes_a_message)
      .def_prop_ro("at_fault", &Handle::at_fault)
      .def("end", [](Handle& self, Completion::State state) { self.completion->end(state, nullptr); })
      .def("mark_launched", [](Handle& self) { self.completion->mark_launched(); })
      .def("detach", [](Handle& self) { self.detached = true; })
      .def("resume", &Handle::resume)
      .def("cancel", &Handle::cancel)
      .def("wait_once", wait)
      .def("report_to",
           [](Handle& self, Queue& queue, nb::object entry, bool or_launch) {
             self.completion->report_to(least_state(or_launch), queue.queue.get(), entry.release().ptr());
           })
      .def("clean_up", &Handle::clean_up)
      .def("blobs", &Handle::blobs)
      .def("commit", &Handle::commit)
      .def("release", &Handle::release)
      .def("release_to_stream", &Handle::release_to_stream);
  module.def("give_up", give_up);
}

}  // namespace aiocoll
