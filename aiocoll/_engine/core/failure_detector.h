// Decides which peers are gone: those whose connection ends, that fall silent, that another rank expels, or that say
// goodbye. It breaks the group for each of them, but for one that said goodbye only if a call still needs it.
#pragma once

#include "core/faults.h"

namespace aiocoll {

class FailureDetector {
 public:
  struct Timing {
    Seconds peer_timeout, heartbeat;
  };
  FailureDetector(Peers& peers, Scheduler& scheduler, Faults& faults, Timing timing,
                  std::function<void(int rank, Presence)> on_gone)
      : peers_(peers), scheduler_(scheduler), faults_(faults), timing_(timing), on_gone_(std::move(on_gone)) {}

  // `origin` is the rank that saw the loss first.
  void lose(int peer, Presence presence, int origin);
  void on_fault(Fault fault);
  void on_expulsion(int from, Expulsion expulsion);
  void on_goodbye(int from, Goodbye goodbye);

  void check_leavers();
  // Moves data, unless it needs a rank that has left. Says whether anything moved.
  bool advance_calls();
  void check_stalls(Seconds time);
  // Sends heartbeats, and loses the peers that are still silent after a last `read` of their channels.
  void beat(Seconds time, const std::function<void(int peer)>& read);
  Seconds next_beat() const { return next_beat_; }

 private:
  void check_rank(int rank) const;
  void finish_what_has_come();

  Peers& peers_;
  Scheduler& scheduler_;
  Faults& faults_;
  const Timing timing_;
  const std::function<void(int, Presence)> on_gone_;
  std::vector<int> leavers_;
  Seconds next_beat_ = 0;
};

}  // namespace aiocoll
