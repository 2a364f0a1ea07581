// Whether a group is broken and why, and the one path by which it breaks. First every array is taken away from the
// links. Then, for a timeout, a cancellation or a mismatch, the peers are asked what they called. Only after that do
// the ops end, so that their errors can say who was at fault. Those that a backend has end when it releases them.
#pragma once

#include "core/scheduler.h"

namespace aiocoll {

class Faults {
 public:
  Faults(OpTable& ops, Peers& peers, Scheduler& scheduler, std::function<void()> on_broken)
      : ops_(ops), peers_(peers), scheduler_(scheduler), on_broken_(std::move(on_broken)) {}

  bool working() const { return !fault_ && !peers_.leaving(); }
  bool broken() const { return fault_ != nullptr; }
  bool diagnosing() const { return diagnosis_ends_ != kNever; }
  Seconds diagnosis_ends() const { return diagnosis_ends_; }
  std::shared_ptr<const Fault> fault() const { return diagnosing() ? nullptr : fault_; }
  Status status_of(int rank);
  void flag_at(volatile int* flag);

  // Whatever goes wrong while data moves breaks the group, and never the thread.
  void guarded(auto action) {
    try {
      action();
    } catch (...) {
      break_for_exception();
    }
  }
  // A receive that has not begun ends alone. Any other op breaks the group.
  void give_up(Op& op, Fault::Kind kind);
  // These three do nothing unless the group is working.
  void break_for(int lost, int origin);
  void break_with(std::string reason);
  void adopt(Fault fault);

  // The peer has answered the diagnosis, or never will.
  void stop_asking(int peer);
  void conclude();
  void tell_peers();

 private:
  void break_for_exception();
  void mismatch(CallId call, const Record* own, int peer);
  void diagnose(Fault fault, CallId call, int peer);
  void halt(Fault fault);
  void settle();

  OpTable& ops_;
  Peers& peers_;
  Scheduler& scheduler_;
  const std::function<void()> on_broken_;
  std::shared_ptr<Fault> fault_;
  volatile int* flag_ = nullptr;  // in memory that a GPU reads
  bool told_ = false;
  Seconds diagnosis_ends_ = kNever;
  std::set<int> unanswered_;
};

}  // namespace aiocoll
