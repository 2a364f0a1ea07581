#include "group/scheduler.h"

#include <algorithm>

namespace aiocoll {

constexpr Seconds kAttemptTime = 500e-6;
constexpr Seconds kFirstStallCheck = 5e-3, kLongestStallCheck = 1;
constexpr size_t kMostWaitsTold = 16;
constexpr Purpose kEachPurpose[kPurposes] = {kCollectives, kMail, kKeyedCollectives, kKeyNotes, kConfirmations};

static Links links_for(Purpose purpose, Peers& peers, std::vector<Transports>& kinds, TrafficByTransport& traffic) {
  return Links(purpose, peers.size, kinds, traffic, peers.signals(purpose));
}

static Completion::State ending_of(const Op& unwanted) {
  return unwanted.given_up == Op::GivenUp::kTimedOut ? Completion::kExpired : Completion::kWithdrawn;
}

Scheduler::Scheduler(OpTable& ops, Peers& peers, std::vector<Transports>& transports, Seconds latency)
    : ops_(ops),
      peers_(peers),
      usual_wait_(std::min(4 * latency, kLongestStallCheck)),
      links_{links_for(kCollectives, peers, transports, traffic_), links_for(kMail, peers, transports, traffic_),
             links_for(kKeyedCollectives, peers, transports, traffic_),
             links_for(kKeyNotes, peers, transports, traffic_), links_for(kConfirmations, peers, transports, traffic_)},
      in_order_(links_[kCollectives]),
      keyed_(links_[kKeyedCollectives]),
      meetings_(peers.rank, peers.size),
      announcer_(peers.rank, peers.size, links_[kKeyNotes], meetings_, peers.signals(kKeyNotes).wake),
      mailbox_(peers.rank, peers.size, links_[kMail], [this](Op& op) { complete(op); }),
      confirmations_(peers),
      confirmer_(peers.rank, peers.size, links_[kConfirmations]) {}

void Scheduler::check_room(const Op& op) const {
  if (op.call->kind == Call::kSend && mailbox_.full(op.peer)) {
    throw std::length_error(std::to_string(kMaxOffers) + " sends to that rank already wait to be received");
  }
  if (op.keyed() && meetings_.pending() >= kMaxPendingKeys) {
    throw std::length_error(std::to_string(kMaxPendingKeys) + " keyed calls already wait for other ranks to come");
  }
}

void Scheduler::add(Op& op) {
  if (op.call->kind != Call::kCollective) return mailbox_.add(op);
  if (op.keyed()) {
    meetings_.come(op.id, op.key, op.signature());
    return take_outcomes();
  }
  in_order_.add(op);
  op.seq = op.place;
  for (auto at = early_.begin(); at != early_.end();) {
    if (const auto [peer, call] = *at++; call.seq == op.seq) compare(peer, call);
  }
}

Seconds Scheduler::attempt(uint64_t id, Seconds spin, Seconds grace, Seconds began) {
  const Op* op = ops_.live(id);
  if (!op || (op->seq && op != in_order_.next()) || op->is_bulk()) return began;
  const Purpose purpose = op->seq ? kCollectives : op->keyed() ? kKeyedCollectives : kMail;
  if (purpose == kKeyedCollectives) {
    if (moves_bulk()) return began;
    links_[kKeyNotes].set_asleep(false);
  }
  if (purpose != kMail && lane_of(*op).any_with_backend()) spin = 0;  // behind kernels that have yet to run, no hurry
  links_[purpose].set_asleep(false);
  Seconds moved_at = began, offered_at = 0, time = began;
  for (bool first = true;; first = false) {
    const bool moved = purpose == kCollectives ? advance_collectives()
                       : purpose != kMail      ? advance_keyed()
                       : first                 ? mailbox_.advance_for(*op)
                                               : mailbox_.advance();
    if (!ops_.live(id) || op->handed_over() || (!moved && !spin)) return time;
    time = now();
    if (moved) moved_at = time;
    if (moved ? time - began > kAttemptTime || (op->seq ? op->is_bulk() : moves_bulk()) : time - moved_at >= spin) {
      return time;
    }
    if (!moved && relax(time - std::max(moved_at, offered_at), grace)) offered_at = time;
  }
}

bool Scheduler::moves_bulk() const {
  const auto is_bulk = [](const Op* op) { return op && op->is_bulk(); };
  return mailbox_.moves_bulk() || is_bulk(in_order_.next()) || is_bulk(keyed_.next());
}

bool Scheduler::advance(Lane& lane, Purpose purpose) {
  if (!lane.next()) return false;
  if (!lane.running()) stalls_[purpose] = {};
  Op* done = nullptr;
  const bool moved = lane.advance(done);
  if (done) complete(*done);
  return moved;
}

bool Scheduler::advance_keyed() {
  const bool heard = announcer_.busy() && announcer_.advance();
  if (heard) take_outcomes();
  return advance(keyed_, kKeyedCollectives) || heard;
}

void Scheduler::take_outcomes() {
  for (const auto [id, kind, rank] : meetings_.outcomes) {
    Op& op = *ops_.live(id);
    if (kind == Meetings::Outcome::kDue) {
      op.late.assign(1, rank);
      op.met = now();
      keyed_.add(op);
    } else {
      op.quitter = rank;
      op.key_was_retired = kind == Meetings::Outcome::kRetired;
      finish(op, Completion::kAbandoned);
    }
  }
  meetings_.outcomes.clear();
}

bool Scheduler::withdraw(Op& op) {
  if (op.place) return false;
  op.late = meetings_.missing(op.id);
  return meetings_.withdraw(op.id) && (take_outcomes(), true);
}

void Scheduler::retire_key(const Op& op) {
  if (!op.receives()) return;
  meetings_.retire(op.key);
  take_outcomes();
}

bool Scheduler::detach(Op& op) {
  if (!op.can_copy_arrays() || (&op == keyed_.next() && links_[kKeyedCollectives].has_loans())) return false;
  ops_.detach(op, ending_of(op));
  return true;
}

void Scheduler::withdraw_unmet() {
  note_missing();
  std::vector<uint64_t> unmet;
  ops_.for_each([&](Op& op) {
    if (op.keyed() && !op.place && !op.late.empty()) op.given_up = Op::GivenUp::kCancelled, unmet.push_back(op.id);
  });
  for (const uint64_t id : unmet) meetings_.withdraw(id);
  take_outcomes();
  if (announcer_.busy()) advance_keyed();
}

void Scheduler::note_missing() {
  if (!meetings_.pending()) return;
  ops_.for_each([&](Op& op) {
    if (op.keyed() && !op.place) op.late = meetings_.missing(op.id);
  });
}

// The links have done their part.
void Scheduler::complete(Op& op) {
  if (!op.backend) return finish(op, Completion::kSucceeded);
  op.phase = Op::Phase::kWithBackend;
  if (op.call->ordered && op.peer == peers_.rank) op.propose();
  op.backend->hand_over(op);
}

void Scheduler::finish(Op& op, Completion::State state) {
  // A keyed call's result is better late than lost.
  const bool is_overdue = op.keyed() && op.given_up == Op::GivenUp::kTimedOut && state == Completion::kSucceeded;
  ops_.end(op, op.is_unwanted() && !is_overdue ? ending_of(op) : state);
}

void Scheduler::release(const Op& op) {
  if (op.place) return confirmer_.reach(op.keyed(), op.place);
  confirmations_.release(op);
  finish_confirmed_messages();
}

void Scheduler::hear_confirmation(int peer, Frame kind) {
  confirmations_.hear(peer, kind);
  if (!halted_) finish_confirmed_messages();
}

void Scheduler::finish_confirmed_messages() {
  for (uint64_t id : confirmations_.take_due()) finish(*ops_.live(id), Completion::kSucceeded);
}

bool Scheduler::advance_confirmations() {
  if (halted_ || !confirmer_.busy() || !confirmer_.advance()) return false;
  for (Lane* lane : {&in_order_, &keyed_}) {
    while (Op* op = lane->take_confirmed(confirmer_.confirmed(lane == &keyed_))) finish(*op, Completion::kSucceeded);
  }
  return true;
}

void Scheduler::halt() {
  halted_ = true;
  note_missing();
  links_[kCollectives].recall_loans();
  links_[kKeyedCollectives].recall_loans();
  in_order_.halt();
  keyed_.halt();
  announcer_.reset();
  mailbox_.reset();
}

void Scheduler::close() {
  std::ranges::for_each(links_, &Links::close);
  in_order_.close();
  keyed_.close();
}

void Scheduler::compare(int peer, CallId call) {
  early_.erase(peer);
  if (call.seq > in_order_.called()) early_[peer] = call;
  check_against_own(call);
}

void Scheduler::check_against_own(CallId call) const {
  const Record* own = call.seq && call.seq <= in_order_.called() ? find(call) : nullptr;
  if (own && own->label->signature != call.signature) throw Mismatch{call.seq};
}

void Scheduler::Stall::note(bool busy, bool moved, Seconds grace) {
  if (moved || !busy) {
    *this = {};
  } else if (since == kNever) {
    since = now();
    next = since + grace;
  }
}

bool Scheduler::Stall::due(Seconds time) {
  if (time < next) return false;
  next = time + std::min(time - since, kLongestStallCheck);
  return true;
}

bool Scheduler::is_under_way(Purpose purpose) const {
  if (purpose == kMail) return mailbox_.busy();
  if (purpose == kConfirmations) return !halted_ && confirmer_.busy();
  return purpose == kKeyNotes ? announcer_.busy() : (purpose == kCollectives ? in_order_ : keyed_).running();
}

const std::vector<Wait>& Scheduler::waits(Purpose purpose) const {
  if (purpose == kMail) return mailbox_.waits();
  if (purpose == kConfirmations) return confirmer_.waits();
  return purpose == kKeyNotes ? announcer_.waits() : (purpose == kCollectives ? in_order_ : keyed_).waits();
}

void Scheduler::note_stalls(bool collectives_moved, bool keyed_moved, bool mail_moved, bool confirmations_moved) {
  stalls_[kCollectives].note(in_order_.running(), collectives_moved, kFirstStallCheck + usual_wait_);
  stalls_[kKeyedCollectives].note(keyed_.running(), keyed_moved, kFirstStallCheck + usual_wait_);
  stalls_[kKeyNotes].note(announcer_.busy(), keyed_moved, kFirstStallCheck);
  stalls_[kMail].note(mailbox_.busy(), mail_moved, kFirstStallCheck);
  stalls_[kConfirmations].note(confirmer_.busy(), confirmations_moved, kFirstStallCheck + usual_wait_);
}

Seconds Scheduler::next_stall_check() {
  Seconds next = kNever;
  for (const Purpose purpose : kEachPurpose) {
    if (stalls_[purpose].next == kNever) continue;
    if (!is_under_way(purpose)) stalls_[purpose] = {};
    next = std::min(next, stalls_[purpose].next);
  }
  return next;
}

// Ranks whose calls differ may each wait for the other to send, so no header would ever show it: tell them the call.
// And a peer that expects no mail or notes does not look for them, so ask it to make room.
void Scheduler::check_stalls(Seconds time, Seconds peer_timeout, const StallJudge& judge) {
  for (const Purpose purpose : kEachPurpose) {
    if (!is_under_way(purpose) || !stalls_[purpose].due(time)) continue;
    Links& links = links_[purpose];
    std::vector<Wait> stuck = waits(purpose);
    const Seconds stalled = time - stalls_[purpose].since;
    for (int peer : links.blockers(stuck)) {
      const int error = !links.failed(peer) ? 0 : links.tampered_with(peer) ? Tls::kForged : ECONNRESET;
      if (judge(peer, stalled, error)) return;
    }
    for (int peer = 0; stalled > peer_timeout && peer < peers_.size; ++peer) {
      if (links.opened(peer) && links.is_blackholed(peer, peer_timeout) && judge(peer, stalled, ETIMEDOUT)) return;
    }
    if (purpose == kCollectives) {
      const std::string call = encode(CallId{in_order_.next()->seq, in_order_.next()->signature()});
      for (int peer : links.blockers(stuck)) peers_.post(peer, Frame::kStalled, call);
    } else if (purpose == kMail || purpose == kKeyNotes) {
      std::erase_if(stuck, [](const Wait& wait) { return !wait.to_send; });
      for (int peer : links.blockers(stuck)) peers_.post(peer, Frame::kWake);
    }
  }
}

void Scheduler::set_asleep(bool asleep) {
  links_[kCollectives].set_asleep(asleep && in_order_.first());
  links_[kMail].set_asleep(asleep && mailbox_.busy());
  links_[kKeyedCollectives].set_asleep(asleep && keyed_.first());
  links_[kKeyNotes].set_asleep(asleep && announcer_.busy());
  links_[kConfirmations].set_asleep(asleep && confirmer_.busy());
}

std::vector<pollfd> Scheduler::watched() const {
  std::vector<pollfd> each, merged;
  for (const Purpose purpose : kEachPurpose) {
    if (is_under_way(purpose)) links_[purpose].watch(waits(purpose), each);
  }
  std::ranges::sort(each, {}, &pollfd::fd);
  for (const pollfd& next : each) {
    if (merged.empty() || merged.back().fd != next.fd) merged.push_back(next);
    merged.back().events |= next.events;
  }
  return merged;
}

bool Scheduler::awaits_connection() {
  return std::ranges::any_of(kEachPurpose, [&](Purpose purpose) {
    const auto is_unconnected = [&](const Wait& wait) { return links_[purpose].unconnected(wait.peer); };
    return is_under_way(purpose) && std::ranges::any_of(waits(purpose), is_unconnected);
  });
}

void Scheduler::make_room_for(int peer) {
  mailbox_.check(peer);
  announcer_.check(peer);
}

Goodbye Scheduler::goodbye(int peer) const {
  const uint64_t called = in_order_.called();
  const Record* last = called ? find({called}) : nullptr;
  return {last ? CallId{called, last->signature()} : CallId{}, in_order_.finished(), keyed_.finished(),
          mailbox_.sent_to(peer), announcer_.sent_to(peer)};
}

void Scheduler::on_goodbye(int peer, const Goodbye& goodbye) {
  for (Links& links : links_) links.forget(peer);
  if (halted_) return;
  mailbox_.drain(peer, goodbye.messages);
  announcer_.drain(peer, goodbye.key_notes);
}

bool Scheduler::needs(int peer, const Goodbye& goodbye) const {
  const auto has_skipped = [](const Lane& lane, uint64_t finished) {
    return lane.first() && lane.first()->place > finished;
  };
  return has_skipped(in_order_, goodbye.finished) || has_skipped(keyed_, goodbye.finished_keyed) ||
         (drained(peer) && (mailbox_.needs(peer) || meetings_.awaits(peer)));
}

const Record* Scheduler::find(CallId call) const {
  const Record* queued = in_order_.at(call.seq);
  return queued ? queued : ops_.find(call);
}

std::vector<int> Scheduler::awaited_by(const Op& op) {
  if (op.peer >= 0) return {op.peer};
  if (!op.place) return meetings_.missing(op.id);
  if (op.phase == Op::Phase::kReleased) return confirmer_.awaited(op.keyed(), op.place);
  const Purpose purpose = op.keyed() ? kKeyedCollectives : kCollectives;
  return links_[purpose].blockers(waits(purpose));
}

Status Scheduler::status(const Record* asked) {
  const Op* current = in_order_.first() ? in_order_.first() : ops_.oldest();
  std::vector<int> waits_for = current ? awaited_by(*current) : std::vector<int>();
  waits_for.resize(std::min(waits_for.size(), kMostWaitsTold));
  Status status{peers_.rank, peers_.presence(peers_.rank), 0, in_order_.called(), in_order_.finished()};
  status.last = describe(ops_.latest());
  status.current = describe(current);
  status.asked = describe(asked);
  status.waits_for = std::move(waits_for);
  return status;
}

}  // namespace aiocoll
