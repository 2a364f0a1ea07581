// A call as Python holds it, and the guard that owns it while it starts. native.pyi says what each method does.
//
// Python can raise between any two bytecodes, as for Ctrl-C, but not within compiled code. So each step here is all or
// nothing, and harmless to repeat.
#pragma once

#include "calls/completion.h"
#include "python/handles.h"
#include "python/pins.h"

namespace aiocoll {

enum StartFlags { kInPlace = 1, kSnapshot = 2, kHeld = 4, kComputed = 8, kDetaches = 16, kAtOnce = 32 };

class CompletionHandle {
 public:
  // Of the op with this id, or of a call that was never started if that is 0.
  CompletionHandle(const GroupHandle& group, uint64_t id, std::shared_ptr<Completion> completion,
                   std::shared_ptr<const Call> call);
  // Of a receive that Python runs, and ends.
  CompletionHandle();
  ~CompletionHandle();

  // Moves the group's calls in this thread, until this one has ended or it is time to `stop`. It waits for no peer
  // unless it `may_spin`, and then briefly. Says whether it has ended.
  bool poll(bool may_spin, Seconds stop);
  bool wait(Completion::State least, Seconds time);
  void report_to(Completion::State least, nanobind::handle queue, nanobind::handle entry);
  void cancel();
  void resume();
  bool commit();
  bool clean_up();
  void release();
  void release_to_stream();
  nanobind::object blobs();
  bool at_fault() const {
    return completion->ended() && completion->op() && completion->op()->given_up == Op::GivenUp::kBrokeGroup;
  }
  bool takes_a_message() const { return call->kind == Call::kReceive || call->kind == Call::kProbe; }
  bool started() const { return id_; }
  const Owned<Group>& group() const { return group_; }
  const Pacing& pacing() const { return group_->pacing; }
  bool finds_counts() const { return call->plan->finds_counts; }
  // Those that it has found, once it has succeeded.
  nanobind::list counts();
  nanobind::object meeting() const;

  const Owned<Completion> completion;
  const std::shared_ptr<const Call> call;
  nanobind::object dispatcher = nanobind::none(), source = dispatcher, target = dispatcher, result = dispatcher;
  int flags = 0;
  bool cancelled = false, committed = false, detached = false;
  Pins pins;
  // For a future: its loop's queue, and that loop's thread.
  nanobind::object queue;
  unsigned long thread = 0;

 private:
  const Owned<Group> group_;
  const uint64_t id_;
  nanobind::object blobs_;
  bool rematched_ = false;
};

inline CompletionHandle& completion_of(nanobind::handle handle) {
  return *nanobind::inst_ptr<CompletionHandle>(handle);
}

// Owns the calls that this thread makes during its life. Unless it fails, the detached ones then pass to the guard
// around it. Others have been handed to their caller, who may be a signal's handler that has interrupted that guard's
// call.
class CallGuard {
 public:
  CallGuard() : slot_(innermost_), outer_(std::exchange(slot_, this)) {}
  ~CallGuard() {
    slot_ = outer_;
    if (outer_) pass_on();
  }
  static void own(nanobind::handle completion);
  bool owns_any() const { return !owned_.empty(); }
  // For an exception on its way out: gives them up.
  void fail();

 private:
  void pass_on() const;

  static constinit thread_local CallGuard* innermost_;
  CallGuard*& slot_;  // looking it up again would cost a small call 1%
  CallGuard* const outer_;
  std::vector<nanobind::object> owned_;
};

}  // namespace aiocoll
