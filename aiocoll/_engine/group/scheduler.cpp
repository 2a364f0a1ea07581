#include "group/scheduler.h"

#include <algorithm>

namespace aiocoll {

constexpr Seconds kAttemptTime = 500e-6;
constexpr Seconds kFirstStallCheck = 5e-3, kLongestStallCheck = 1;
constexpr size_t kMostWaitsTold = 16;

Scheduler::Scheduler(OpTable& ops, Peers& peers, std::vector<Transports>& transports, Seconds latency)
    : ops_(ops),
      peers_(peers),
      usual_wait_(std::min(4 * latency, kLongestStallCheck)),
      collective_links_(kCollectives, peers.size, transports, traffic_, peers.signals(kCollectives)),
      mail_links_(kMail, peers.size, transports, traffic_, peers.signals(kMail)),
      runner_(collective_links_),
      mailbox_(peers.rank, peers.size, mail_links_, [this](Op& op) { complete(op); }),
      confirmations_(peers) {}

void Scheduler::add(Op& op) {
  if (op.call->kind != Call::kCollective) return mailbox_.add(op);
  op.seq = ++called_;
  queue_.push_back(&op);
  for (auto at = early_.begin(); at != early_.end();) {
    if (const auto [peer, call] = *at++; call.seq == called_) compare(peer, call);
  }
}

Seconds Scheduler::attempt(uint64_t id, Seconds spin, Seconds grace, Seconds began) {
  const Op* op = ops_.live(id);
  if (!op || (op->seq && op != next_collective()) || op->is_bulk()) return began;
  const bool collective = op->seq;
  if (collective && ready_) spin = 0;  // behind kernels that have yet to run there is no hurry
  (collective ? collective_links_ : mail_links_).set_asleep(false);
  Seconds moved_at = began, time = began;
  for (bool first = true;; first = false) {
    const bool moved = collective ? advance_collectives() : first ? mailbox_.advance_for(*op) : mailbox_.advance();
    if (!ops_.live(id) || op->handed_over() || (!moved && !spin)) return time;
    time = now();
    if (moved) moved_at = time;
    if (moved ? time - began > kAttemptTime || (collective ? op->is_bulk() : mailbox_.moves_bulk())
              : time - moved_at >= spin) {
      return time;
    }
    if (!moved) relax(time - moved_at, grace);
  }
}

bool Scheduler::moves_bulk() const {
  return mailbox_.moves_bulk() || (next_collective() && next_collective()->is_bulk());
}

// The one for the links to work on. Only a GPU's calls may begin before those ahead have ended: its stream orders them.
Op* Scheduler::next_collective() const {
  if (ready_ == queue_.size() || queue_[ready_]->phase == Op::Phase::kHeld) return nullptr;
  return !ready_ || queue_[ready_]->call->ordered ? queue_[ready_] : nullptr;
}

bool Scheduler::advance_collectives() {
  if (!next_collective()) return false;
  Op& op = *next_collective();
  if (!runner_.running()) {
    runner_.begin(op);
    collective_stall_ = {};
  }
  const bool moved = runner_.finished() || runner_.advance();
  if (runner_.finished()) {
    runner_.reset();
    complete(op);
  }
  return moved;
}

// The links have done their part.
void Scheduler::complete(Op& op) {
  if (!op.backend) return succeed(op);
  op.phase = Op::Phase::kWithBackend;
  if (op.seq) ++ready_;
  if (op.call->ordered && op.peer == peers_.rank) op.propose();
  op.backend->hand_over(op);
}

void Scheduler::succeed(Op& op) {
  if (op.seq) {
    queue_.pop_front();
    finished_ = op.seq;
  }
  if (!op.returning()) return ops_.end(op, Completion::kSucceeded);
  ops_.end(op, op.given_up == Op::GivenUp::kTimedOut ? Completion::kExpired : Completion::kWithdrawn);
}

void Scheduler::finish_confirmed() {
  if (halted_) return;
  for (uint64_t id : confirmations_.take_due()) succeed(*ops_.live(id));
  for (const uint64_t all = confirmations_.spread(); ready_ && queue_.front()->seq <= all; --ready_) {
    succeed(*queue_.front());
  }
}

void Scheduler::halt() {
  halted_ = true;
  collective_links_.recall_loans();
  runner_.reset();
  mailbox_.reset();
  queue_.clear();
  ready_ = 0;
}

void Scheduler::close() {
  collective_links_.close();
  mail_links_.close();
  runner_.free_memory();
}

void Scheduler::compare(int peer, CallId call) {
  early_.erase(peer);
  if (call.seq > called_) early_[peer] = call;
  check_against_own(call);
}

void Scheduler::check_against_own(CallId call) const {
  const Record* own = call.seq && call.seq <= called_ ? find(call) : nullptr;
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

void Scheduler::note_stalls(bool collectives_moved, bool mail_moved) {
  collective_stall_.note(runner_.running(), collectives_moved, kFirstStallCheck + usual_wait_);
  mail_stall_.note(mailbox_.busy(), mail_moved, kFirstStallCheck);
}

Seconds Scheduler::next_stall_check() {
  if (!runner_.running()) collective_stall_ = {};
  if (!mailbox_.busy()) mail_stall_ = {};
  return std::min(collective_stall_.next, mail_stall_.next);
}

// Ranks whose calls differ may each wait for the other to send, so no header would ever show it: tell them the call.
// And a peer that expects no mail does not look for it, so ask it to make room.
void Scheduler::check_stalls(Seconds time, Seconds peer_timeout, const StallJudge& judge) {
  const auto check = [&](Stall& stall, Links& links, std::vector<Wait> waits, Frame kind, const std::string& body) {
    for (int peer : links.blockers(waits)) {
      const int error = !links.failed(peer) ? 0 : links.tampered_with(peer) ? Tls::kForged : ECONNRESET;
      if (judge(peer, time - stall.since, error)) return;
    }
    for (int peer = 0; time - stall.since > peer_timeout && peer < peers_.size; ++peer) {
      if (links.opened(peer) && links.is_blackholed(peer, peer_timeout) && judge(peer, time - stall.since, ETIMEDOUT))
        return;
    }
    if (kind == Frame::kWake) std::erase_if(waits, [](const Wait& wait) { return !wait.to_send; });
    for (int peer : links.blockers(waits)) peers_.post(peer, kind, body);
  };
  if (runner_.running() && collective_stall_.due(time)) {
    const CallId call{next_collective()->seq, next_collective()->label->signature};
    check(collective_stall_, collective_links_, runner_.waits(), Frame::kStalled, encode(call));
  }
  if (mailbox_.busy() && mail_stall_.due(time)) check(mail_stall_, mail_links_, mailbox_.waits(), Frame::kWake, {});
}

void Scheduler::set_asleep(bool asleep) {
  collective_links_.set_asleep(asleep && !queue_.empty());
  mail_links_.set_asleep(asleep && mailbox_.busy());
}

std::vector<pollfd> Scheduler::watched() const {
  std::vector<pollfd> each, merged;
  collective_links_.watch(runner_.waits(), each);
  if (mailbox_.busy()) mail_links_.watch(mailbox_.waits(), each);
  std::ranges::sort(each, {}, &pollfd::fd);
  for (const pollfd& next : each) {
    if (merged.empty() || merged.back().fd != next.fd) merged.push_back(next);
    merged.back().events |= next.events;
  }
  return merged;
}

bool Scheduler::awaits_connection() {
  const auto awaits = [](Links& links, const std::vector<Wait>& waits) {
    return std::ranges::any_of(waits, [&](const Wait& wait) { return links.unconnected(wait.peer); });
  };
  return awaits(collective_links_, runner_.waits()) || awaits(mail_links_, mailbox_.waits());
}

void Scheduler::forget(int peer) {
  collective_links_.forget(peer);
  mail_links_.forget(peer);
}

const Record* Scheduler::find(CallId call) const {
  const bool queued = !queue_.empty() && call.seq >= queue_.front()->seq && call.seq <= queue_.back()->seq;
  return queued ? queue_[call.seq - queue_.front()->seq] : ops_.find(call);
}

Status Scheduler::status(const Record* asked) {
  const Op* current = queue_.empty() ? ops_.oldest() : queue_.front();
  std::vector<int> waits_for = collective_links_.blockers(runner_.waits());
  if (current && current->peer >= 0) waits_for = {current->peer};
  if (current && current->seq && current->phase == Op::Phase::kReleased)
    waits_for = confirmations_.awaited(current->seq);
  waits_for.resize(std::min(waits_for.size(), kMostWaitsTold));
  const CallInfo last = describe(ops_.latest());
  const int rank = peers_.rank;
  return {rank, peers_.presence(rank), 0, called_, finished_, last, describe(current), describe(asked), waits_for};
}

Goodbye Scheduler::goodbye() const {
  const Record* last = called_ ? find({called_}) : nullptr;
  return {last ? CallId{called_, last->label->signature} : CallId{}, finished_};
}

}  // namespace aiocoll
