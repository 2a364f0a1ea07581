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
                  std::function<bool()> advance_calls, std::function<void(int rank, Presence)> on_gone)
      : peers_(peers),
        scheduler_(scheduler),
        faults_(faults),
        timing_(timing),
        advance_calls_(std::move(advance_calls)),
        on_gone_(std::move(on_gone)) {}

  // The `origin`, which saw the loss first, tells everyone, the lost rank too, so all count the same ranks as living.
  void lose(int peer, Presence presence, int origin) {
    if (peers_.presence(peer) != Presence::kPresent || peers_.leaving()) return;
    peers_.mark(peer, presence);
    if (peers_.presence(peers_.rank) == Presence::kPresent) {
      const std::string expulsion = encode(Expulsion{peer, presence});
      origin == peers_.rank ? peers_.tell_all(Frame::kExpel, expulsion) : peers_.post(peer, Frame::kExpel, expulsion);
    }
    peers_.hang_up(peer);
    faults_.stop_asking(peer);
    finish_what_has_come();
    faults_.break_for(peer, origin);
    on_gone_(peer, presence);
  }

  void on_fault(Fault fault) {
    check_rank(fault.origin);
    for (const Status& status : fault.statuses) {
      check_rank(status.rank);
      if (status.presence > Presence::kExcluded) throw ProtocolError("a presence is of no known kind");
    }
    if (fault.kind > Fault::kAbort) throw ProtocolError("a fault is of no known kind");
    finish_what_has_come();
    faults_.adopt(std::move(fault));
  }

  void on_expulsion(int from, Expulsion expulsion) {
    const auto [rank, presence] = expulsion;
    check_rank(rank);
    if (presence < Presence::kDead || presence > Presence::kExcluded) throw ProtocolError("an expulsion has no cause");
    if (rank != peers_.rank) return lose(rank, presence, from);
    peers_.mark(rank, presence);
    faults_.break_for(rank, from);
    on_gone_(rank, presence);
    for (int peer = 0; peer < peers_.size; ++peer) lose(peer, Presence::kExcluded, from);
  }

  void on_goodbye(int from, Goodbye goodbye) {
    if (peers_.presence(from) == Presence::kLeft) throw ProtocolError("a peer left twice");
    peers_.mark_left(from, goodbye.finished);
    faults_.stop_asking(from);
    leavers_.push_back(from);
    scheduler_.forget(from);
    if (faults_.working()) scheduler_.mailbox().drain(from, goodbye.messages);
    on_gone_(from, Presence::kLeft);
    faults_.guarded([&] { scheduler_.compare(from, goodbye.last); });
    check_leavers();
  }

  // A rank that closed waits for its channel to close, which says that all it sent has been read.
  void check_leavers() {
    for (int leaver : leavers_) {
      const bool drained = scheduler_.mailbox().drained(leaver);
      if (drained) peers_.hang_up(leaver);
      const Op* first = scheduler_.first_collective();
      const bool skipped = first && first->seq > peers_.finished(leaver);
      if (faults_.working() && (skipped || (drained && scheduler_.mailbox().needs(leaver)))) {
        faults_.break_for(leaver, peers_.rank);
        faults_.tell_peers();
      }
    }
  }

  void check_stalls(Seconds time) {
    scheduler_.check_stalls(time, [&](int peer, Seconds stalled, bool link_failed) {
      // A rank that has left sends no heartbeats, and what it still owes may have been cut off.
      const bool overdue = peers_.presence(peer) == Presence::kLeft && stalled > timing_.peer_timeout;
      if (!overdue && !(link_failed && stalled > kLinkGrace)) return false;
      lose(peer, Presence::kDead, peers_.rank);
      faults_.break_for(peer, peers_.rank);
      return true;
    });
  }

  // Sends heartbeats, and loses the peers that are still silent after a last `read` of their channels.
  void beat(Seconds time, const std::function<void(int)>& read) {
    // If this process was itself stopped, as by Ctrl-Z, the peers' silence meanwhile proves nothing.
    const bool was_stopped = time - next_beat_ > timing_.peer_timeout / 2;
    next_beat_ = time + timing_.heartbeat;
    if (peers_.leaving()) return;
    for (int peer = 0; peer < peers_.size; ++peer) {
      if (was_stopped) peers_.excuse_silence(peer, time);
      if (peers_.silence(peer, time) > timing_.peer_timeout) read(peer);
      if (peers_.silence(peer, time) > timing_.peer_timeout) lose(peer, Presence::kSilent, peers_.rank);
    }
    peers_.tell_all(Frame::kHeartbeat, encode(scheduler_.status(nullptr)));
  }

  Seconds next_beat() const { return next_beat_; }

 private:
  // A data link ends a moment before the control channel says why. Past this, the link itself has failed.
  static constexpr Seconds kLinkGrace = 0.5;
  static constexpr size_t kMostLastSteps = 32;

  void check_rank(int rank) const {
    if (rank < 0 || rank >= peers_.size) throw ProtocolError("a rank is out of range");
  }

  // A peer's news can overtake the data that it sent first, and should not fail a call that lacks nothing more.
  void finish_what_has_come() {
    for (size_t steps = 0; steps < kMostLastSteps && faults_.working() && advance_calls_();) ++steps;
  }

  Peers& peers_;
  Scheduler& scheduler_;
  Faults& faults_;
  const Timing timing_;
  const std::function<bool()> advance_calls_;
  const std::function<void(int, Presence)> on_gone_;
  std::vector<int> leavers_;
  Seconds next_beat_ = 0;
};

}  // namespace aiocoll
