#include "python/py_completion.h"

#include <nanobind/stl/vector.h>

#include "python/py_queue.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

constexpr Seconds kLongestCancel = 6;   // more than a backend may take to let go of an aborted call
constexpr Seconds kLongestPoll = 1e-3;  // before a waiting thread lets others at the group

Completion::State least_state(bool or_launch) { return or_launch ? Completion::kLaunched : Completion::kSucceeded; }

// All are cancelled before any is waited for, so that the messages which they put back keep their order. No signal
// ends the wait: the caller is about to get its arrays back.
void give_up(const std::vector<nb::object>& completions) {
  for (nb::handle each : completions) nb::cast<CompletionHandle&>(each).cancel();
  const Seconds deadline = now() + kLongestCancel;
  for (nb::handle each : completions) {
    CompletionHandle& handle = completion_of(each);
    if (handle.started() && handle.wait(Completion::kSucceeded, deadline - now())) handle.clean_up();
  }
  for (nb::handle each : completions) call_method(each, NAME(abandon));
}

}  // namespace

CompletionHandle::CompletionHandle(const GroupHandle& group, uint64_t id, std::shared_ptr<Completion> completion,
                                   std::shared_ptr<const Call> call)
    : completion(std::move(completion)), call(std::move(call)), group_(group.group), id_(id) {}

CompletionHandle::CompletionHandle()
    : completion(std::make_shared<Completion>()),
      call(std::make_shared<Call>(Call::kReceive, nullptr, std::make_shared<Plan>())),
      group_(nullptr),
      id_(0) {}

// A queue holds a call until it has ended, so one goes sooner only with the interpreter, or after a backend has ignored
// its abort. The arrays must then stay.
CompletionHandle::~CompletionHandle() {
  if (!started() || (!completion.inherited() && completion->ended())) return;
  source.release();
  target.release();
  new Pins(std::move(pins));
}

bool CompletionHandle::poll(bool may_spin, Seconds stop) {
  Group& group = *group_.get();
  while (group.poll(may_spin ? group.pacing.hold : 0, stop) == Polled::kOneEnded && !completion->ended()) continue;
  return completion->ended();
}

bool CompletionHandle::wait(Completion::State least, Seconds time) {
  Completion& awaited = *completion.get();
  if (awaited.state() >= least || time <= 0) return awaited.state() >= least;
  if (!started()) return without_gil([&] { return awaited.wait(least, time); });
  return without_gil([&, &group = *group_.get(), deadline = now() + time] {
    Seconds time = now();
    while (awaited.state() < least && time < deadline &&
           group.poll(kLongestPoll, std::min(deadline, time + kLongestPoll)) != Polled::kNoMore) {
      time = now();
    }
    if (group.busy() && time < group.leased_until()) group.end_lease();
    return awaited.state() >= least || awaited.wait(least, deadline - time);
  });
}

void CompletionHandle::report_to(Completion::State least, nb::handle queue, nb::handle entry) {
  const auto& to = nb::inst_ptr<CompletionQueueHandle>(queue)->queue.get();
  completion->report_to(least, to, entry.inc_ref().ptr());
}

void CompletionHandle::cancel() {
  if (committed) return;
  cancelled = true;
  if (!started()) return;
  if (completion->can_reopen() && blobs_.is_valid() && call->cargo == Call::kState) {
    completion->op()->blobs[0] = copy_blob(blobs_[nb::int_(0)]);
  }
  blobs_.reset();
  group_->cancel(id_, completion.get());
}

void CompletionHandle::resume() {
  if (started()) group_->resume(id_);
}

bool CompletionHandle::commit() { return committed = completion->ended(); }

bool CompletionHandle::clean_up() {
  const Completion::State state = completion->state();
  const bool given_up = state == Completion::kWithdrawn || state == Completion::kExpired;
  if (given_up && !std::exchange(rematched_, true) && call->peer >= 0) group_->rematch(*call);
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
  if (!call->offloaded) throw std::logic_error("the engine itself uses the arrays");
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
  if (finds_counts()) blobs[NAME(counts)] = counts();
  return blobs_ = blobs;
}

nb::list CompletionHandle::counts() {
  nb::list counts;
  for (const uint64_t rows : completion->op()->counts) counts.append(rows);
  return counts;
}

nb::object CompletionHandle::meeting() const {
  const Op* op = completion->ended() ? completion->op() : nullptr;
  if (!op || !op->keyed()) return nb::none();
  return nb::make_tuple(to_python(op->key), op->met == kNever ? op->late : std::vector<int>(), op->quitter,
                        op->key_was_retired, op->ended - op->started);
}

constinit thread_local CallGuard* CallGuard::innermost_ = nullptr;

void CallGuard::pass_on() const {
  for (nb::handle each : owned_) {
    if (completion_of(each).detached) own(each);
  }
}

void CallGuard::own(nb::handle completion) {
  if (innermost_) innermost_->owned_.push_back(nb::borrow(completion));
}

void CallGuard::fail() { give_up(std::exchange(owned_, {})); }

void bind_completion(nb::module_& module) {
  nb::class_<Pins>(module, "Pins")
      .def(nb::init())
      .def("add_buffer", &Pins::add_buffer)
      .def("add_storage", &Pins::add_storage);

  using Handle = CompletionHandle;
  nb::class_<Handle>(module, "Completion")
      .def("__init__",
           [](nb::pointer_and_handle<Handle> self) {
             new (self.p) Handle();
             CallGuard::own(self.h);
           })
      .def("end", [](Handle& self, Completion::State state) { self.completion->end(state, nullptr); })
      .def_ro("dispatcher", &Handle::dispatcher)
      .def_prop_ro("kind", [](Handle& self) { return self.call->kind; })
      .def_prop_ro("peer", [](Handle& self) { return self.call->peer; })
      .def_prop_ro("summary", [](Handle& self) { return to_python(self.call->label->summary); })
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
      .def_prop_ro("at_fault", &Handle::at_fault)
      .def("meeting", &Handle::meeting)
      .def("mark_launched", [](Handle& self) { self.completion->mark_launched(); })
      .def("detach", [](Handle& self) { self.detached = true; })
      .def("resume", &Handle::resume)
      .def("cancel", &Handle::cancel)
      .def("wait_once",
           [](Handle& self, Seconds time, bool or_launch) { return self.wait(least_state(or_launch), time); })
      .def("report_to", [](Handle& self, nb::pointer_and_handle<CompletionQueueHandle> queue, nb::handle entry,
                           bool or_launch) { self.report_to(least_state(or_launch), queue.h, entry); })
      .def("clean_up", &Handle::clean_up)
      .def("blobs", &Handle::blobs)
      .def("commit", &Handle::commit)
      .def("release", &Handle::release)
      .def("release_to_stream", &Handle::release_to_stream);
  module.def("give_up", give_up);
}

}  // namespace aiocoll
