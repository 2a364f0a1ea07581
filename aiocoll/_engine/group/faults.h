// Whether a group is broken and why, and the one path by which it breaks. First every array is taken away from the
// links. Then, for a timeout, a cancellation or a mismatch, the peers are asked what they called. Only after that do
// the ops end, so that their errors can say who was at fault. Those that a backend has end when it releases them.
#pragma once

#include "group/events.h"
#include "group/fingerprint.h"
#include "group/scheduler.h"

namespace aiocoll {

class Faults {
 public:
  Faults(OpTable& ops, Peers& peers, Scheduler& scheduler, const EventSink& events, Seconds peer_timeout);
  bool working() const { return !fault_ && !peers_.leaving(); }
  bool broken() const { return fault_ != nullptr; }
  bool diagnosing() const { return diagnosis_ends_ != kNever; }
  Seconds diagnosis_ends() const { return diagnosis_ends_; }
  std::shared_ptr<const Fault> fault() const { return diagnosing() ? nullptr : fault_; }

  // What is known of a rank, this one included.
  Status status_of(int rank);
  // Has `flag` set to 1 the moment that the group breaks.
  void flag_at(volatile int* flag);
  // Runs an action that moves data. Whatever it throws breaks the group, and never the thread.
  void guarded(auto action) {
    try {
      action();
    } catch (...) {
      break_on_exception();
    }
  }

  // Cancels an op, or times it out. A probe or a receive ends alone, unless a backend has begun it. So does a keyed
  // call, unless it cannot be left and then does not finish. Any other op breaks the group.
  void give_up(Op& op, Fault::Kind kind);
  // These five break the group, if it is still working: for a lost rank, a failed link, a lack of resources, any other
  // reason, and a fault that a peer has found.
  void break_for(int lost);
  void break_link(int peer, int error);
  void fail_on_resource_error(const std::system_error& error);
  void break_with(std::string reason);
  void adopt(Fault fault);
  // These two give this rank's answer to a peer's diagnosis, and take a peer's answer to its own.
  std::string answer(Query query);
  void hear_answer(int peer, std::string_view answer);
  // Notes that a peer has answered the diagnosis, or never will.
  void stop_asking(int peer);
  // Has any diagnosis end just after `deadline` at the latest, since a caller then gives up.
  void hurry(Seconds deadline);
  // Ends the diagnosis with the answers that have come, tells the peers, and ends the ops.
  void conclude();
  // These two send the fault: once to all, and again to a peer that has only now opened the group.
  void tell_peers();
  void tell_again(int peer);

 private:
  void break_on_exception();
  Fault about(Fault::Kind kind, int peer);
  bool give_up_keyed(Op& op, Fault::Kind kind);
  void mismatch(CallId call, const Record* own, int peer, std::span<const uint64_t> signatures = {});
  void diagnose(Fault fault, CallId call, int only, std::span<const uint64_t> signatures = {});
  void halt(Fault fault);
  void settle();

  OpTable& ops_;
  Peers& peers_;
  Scheduler& scheduler_;
  const EventSink& events_;
  const Seconds peer_timeout_;
  std::shared_ptr<Fault> fault_;
  volatile int* flag_ = nullptr;  // in memory that a GPU reads
  bool told_ = false;
  Seconds diagnosis_ends_ = kNever;
  std::set<int> unanswered_;
};

}  // namespace aiocoll
