#include "core/failure_detector.h"

namespace aiocoll {

// A data link ends a moment before the control channel says why. Past this, the link itself has failed.
constexpr Seconds kLinkGrace = 0.5;
constexpr size_t kMostLastSteps = 32;

// Whoever sees a loss first tells everyone, the lost rank too, so that all count the same ranks as living.
void FailureDetector::lose(int peer, Presence presence, int origin) {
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

void FailureDetector::check_rank(int rank) const {
  if (rank < 0 || rank >= peers_.size) throw ProtocolError("a rank is out of range");
}

// A peer's news can overtake the data that it sent first, and should not fail a call that lacks nothing more.
void FailureDetector::finish_what_has_come() {
  for (size_t steps = 0; steps < kMostLastSteps && faults_.working() && advance_calls();) ++steps;
}

void FailureDetector::on_fault(Fault fault) {
  check_rank(fault.origin);
  for (const Status& status : fault.statuses) check_rank(status.rank);
  if (fault.kind > Fault::kAbort) throw ProtocolError("a fault is of no known kind");
  finish_what_has_come();
  faults_.adopt(std::move(fault));
}

void FailureDetector::on_expulsion(int from, Expulsion expulsion) {
  const auto [rank, presence] = expulsion;
  check_rank(rank);
  if (presence < Presence::kDead || presence > Presence::kExcluded) throw ProtocolError("an expulsion has no cause");
  if (rank != peers_.rank) return lose(rank, presence, from);
  peers_.mark(rank, presence);
  faults_.break_for(rank, from);
  on_gone_(rank, presence);
  for (int peer = 0; peer < peers_.size; ++peer) lose(peer, Presence::kExcluded, from);
}

void FailureDetector::on_goodbye(int from, Goodbye goodbye) {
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
void FailureDetector::check_leavers() {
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

bool FailureDetector::advance_calls() {
  check_leavers();
  if (!faults_.working()) return false;
  bool collectives = true, mail = true;  // breaking the group counts as moving
  faults_.guarded([&] { collectives = scheduler_.advance_collectives(); });
  faults_.guarded([&] { mail = scheduler_.advance_mail(); });
  scheduler_.note_stalls(collectives, mail);
  return collectives || mail;
}

void FailureDetector::check_stalls(Seconds time) {
  scheduler_.check_stalls(time, [&](int peer, Seconds stalled, bool link_failed) {
    // A rank that has left sends no heartbeats, and what it still owes may have been cut off.
    const bool overdue = peers_.presence(peer) == Presence::kLeft && stalled > timing_.peer_timeout;
    if (!overdue && !(link_failed && stalled > kLinkGrace)) return false;
    lose(peer, Presence::kDead, peers_.rank);
    faults_.break_for(peer, peers_.rank);
    return true;
  });
}

void FailureDetector::beat(Seconds time, const std::function<void(int)>& read) {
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

}  // namespace aiocoll
