#include "group/failure_detector.h"

#include <algorithm>

namespace aiocoll {

constexpr size_t kMostLastSteps = 32;

FailureDetector::FailureDetector(Peers& peers, Scheduler& scheduler, Faults& faults, const EventSink& events,
                                 Seconds peer_timeout, std::function<bool()> advance_calls)
    : peers_(peers),
      scheduler_(scheduler),
      faults_(faults),
      events_(events),
      peer_timeout_(peer_timeout),
      advance_calls_(std::move(advance_calls)),
      watched_(peers.size) {}

void FailureDetector::on_contact(int peer, Contact contact) {
  Watched& watched = watched_[peer];
  if (contact == Contact::kDead) return on_death(peer);
  if (contact == watched.contact || !peers_.present(peer) || watched.parted || peers_.leaving()) return;
  if (std::max(std::exchange(watched.contact, contact), contact) >= Contact::kSilent) report_due_ = true;
  events_.emit(events::ContactChanged{peer, contact});
}

// The others see a death for themselves, so it is reported only with the next heartbeat, unless someone has doubts.
void FailureDetector::on_death(int peer) {
  peers_.hang_up(peer);
  if (!peers_.present(peer) || watched_[peer].parted || peers_.leaving()) return;
  peers_.mark({peer, Presence::kDead});
  unreported_ = true;
  report_due_ |= watched_[peer].doubted;
  lose(peer);
  events_.emit(events::Departed{peer, Presence::kDead});
}

// All at once, so that a rank which has lost touch tells nobody on the far side of only some of them.
void FailureDetector::expel(std::vector<Sighting> verdicts) {
  if (peers_.leaving()) return;
  std::erase_if(verdicts, [&](const Sighting& verdict) { return !peers_.present(verdict.rank); });
  if (verdicts.empty()) return;
  for (const Sighting& verdict : verdicts) peers_.mark(verdict);
  report();
  for (const Sighting& verdict : verdicts) peers_.hang_up(verdict.rank);
  for (const Sighting& verdict : verdicts) lose(verdict.rank);
  if (peers_.present(peers_.rank)) return faults_.tell_peers();
  for (int peer = 0; peer < peers_.size; ++peer) {
    peers_.hang_up(peer);
    if (!peers_.present(peer)) continue;
    peers_.mark({peer, Presence::kExcluded});
    lose(peer);
  }
}

void FailureDetector::on_report(int from, std::string_view body) {
  auto sightings = decode<std::vector<Sighting>>(body);
  for (const Sighting& sighting : sightings) {
    check(sighting.rank, sighting.presence, sighting.other_end);
    const bool gone = sighting.presence != Presence::kPresent;
    // One of the two is out, so the peer's going is no death.
    watched_[from].parted |= gone && (sighting.rank == from || sighting.rank == peers_.rank);
    if (gone || std::exchange(watched_[sighting.rank].doubted, true)) continue;
    report_due_ |= !peers_.present(sighting.rank);
  }
  if (watched_[from].parted) peers_.hang_up(from);
  events_.emit(events::Reported{from, std::move(sightings)});
}

void FailureDetector::on_fault(Fault fault) {
  check(fault.origin);
  const bool needs_status = fault.kind != Fault::kAbort;
  if (fault.kind > Fault::kAbort || (needs_status && fault.statuses.empty())) throw ProtocolError("a fault is garbled");
  for (const Status& status : fault.statuses) {
    check(status.rank, status.presence, status.other_end);
    for (int rank : status.alike) check(rank);
  }
  finish_what_has_come();
  faults_.adopt(std::move(fault));
}

// Both processes live, since the news came over their channel. Data may have been lost, so the group cannot go on.
void FailureDetector::on_link_down(int peer, int error) {
  finish_what_has_come();
  faults_.break_link(peer, error);
}

void FailureDetector::on_goodbye(int from, Goodbye goodbye) {
  if (peers_.presence(from) == Presence::kLeft) throw ProtocolError("a peer left twice");
  peers_.mark_left(from, goodbye.finished);
  report_due_ |= watched_[from].doubted;
  faults_.stop_asking(from);
  leavers_.emplace_back(from, goodbye);
  scheduler_.on_goodbye(from, goodbye);
  events_.emit(events::Departed{from, Presence::kLeft});
  faults_.guarded([&] { scheduler_.compare(from, goodbye.last); });
  check_leavers();
}

// A rank that closed waits for each peer to hang up, which says that all it sent has been read.
void FailureDetector::check_leavers() {
  for (const auto& [leaver, goodbye] : leavers_) {
    if (scheduler_.drained(leaver)) {
      peers_.post(leaver, Frame::kHangUp);
      peers_.hang_up(leaver);
    }
    if (faults_.working() && scheduler_.needs(leaver, goodbye)) {
      faults_.break_for(leaver);
      faults_.tell_peers();
    }
  }
}

// A link also ends when its peer dies or leaves. So the peer is told, and breaks the group if it has done neither.
void FailureDetector::check_stalls(Seconds time) {
  scheduler_.check_stalls(time, peer_timeout_, [&](int peer, Seconds stalled, int link_error) {
    if (peers_.presence(peer) != Presence::kLeft) {
      if (link_error) peers_.post(peer, Frame::kLinkDown, encode<int32_t>(link_error));
      return false;
    }
    // Nothing watches a rank that has left, and what it still owes may have been cut off.
    if (!link_error && stalled <= peer_timeout_) return false;
    faults_.break_for(peer);
    faults_.tell_peers();
    return true;
  });
}

// Only now does the peer keep this group's heartbeat, and it has dropped whatever it was told before.
void FailureDetector::on_greeting(int peer) {
  peers_.channel(peer)->limit_silence(peer_timeout_);
  if (!reported_.empty()) peers_.post(peer, Frame::kReport, reported_);
  faults_.tell_again(peer);
}

void FailureDetector::report() {
  report_due_ = unreported_ = false;
  std::vector<Sighting> sightings;
  for (int peer = 0; peer < peers_.size; ++peer) {
    if (!peers_.present(peer) || watched_[peer].contact >= Contact::kSilent) sightings.push_back(peers_.sighting(peer));
  }
  if (!peers_.leaving()) peers_.tell_all(Frame::kReport, reported_ = encode(sightings));
}

void FailureDetector::check(int rank, Presence presence, int other_end) const {
  if (rank < 0 || rank >= peers_.size || other_end >= peers_.size) throw ProtocolError("a rank is out of range");
  if (presence > Presence::kExcluded) throw ProtocolError("a presence is of no known kind");
  if (presence == Presence::kUnlinked && other_end < 0) throw ProtocolError("a link lacks an end");
}

void FailureDetector::lose(int rank) {
  faults_.stop_asking(rank);
  finish_what_has_come();
  faults_.break_for(rank);
}

// A peer's news can overtake the data that it sent first, and should not fail a call that lacks nothing more.
void FailureDetector::finish_what_has_come() {
  for (size_t steps = 0; steps < kMostLastSteps && faults_.working() && advance_calls_();) ++steps;
}

}  // namespace aiocoll
