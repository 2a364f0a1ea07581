// A call as Python holds it, and the guard that owns it while it starts. native.pyi says what each method does.
//
// Python can raise between any two bytecodes, as for Ctrl-C, but not within compiled code. So each step here is all or
// nothing, and harmless to repeat.
#pragma once

#include "calls/completion.h"
#include "python/handles.h"
#include "python/pins.h"

namespace aiocoll {

struct CompletionQueueHandle {
  Owned<CompletionQueue> queue{std::make_shared<CompletionQueue>()};
  Seconds turned = now();  // when its loop last ran other tasks
  int failures = 0;        // of its first entry
  bool running = false, run_requested = false;

  ~CompletionQueueHandle();
  // Awaiting a finished future does not yield, so now and then a call must end late, to let other tasks in.
  bool turn_is_due(Seconds time) const { return time - turned > 500e-6; }
};

enum StartFlags { kInPlace = 1, kSnapshot = 2, kHeld = 4, kComputed = 8 };

class CompletionHandle {
 public:
  CompletionHandle(nanobind::object dispatcher, nanobind::object program, nanobind::object source,
                   nanobind::object target, int flags, nanobind::object result);
  ~CompletionHandle();

  // Ties it to an op that has started.
  void adopt(const GroupHandle& group, uint64_t id, std::shared_ptr<Completion> completion);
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
  bool takes_a_message() const { return call().kind == Call::kReceive || call().kind == Call::kProbe; }
  bool started() const { return group_.has_value(); }

  Owned<Completion> completion{std::make_shared<Completion>()};
  nanobind::object dispatcher, program, source, target, result;
  int flags;
  bool cancelled = false, committed = false, detached = false;
  Pins pins;

 private:
  const Call& call() const { return *nanobind::cast<const CallHandle&>(program[0]).call; }

  std::optional<GroupHandle> group_;
  uint64_t id_ = 0;
  nanobind::object blobs_;
  bool rematched_ = false;
};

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
