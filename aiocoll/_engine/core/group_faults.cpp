// The one abort path. halt() takes every array away from the links at once; the ops end in settle(), after any
// diagnosis, so that their errors can say who was at fault. Those that a backend has end when it releases them.
#include <algorithm>

#include "core/group.h"

namespace aiocoll {
namespace {

constexpr Seconds kDiagnosisTime = 0.07;
constexpr size_t kMostWaitsTold = 16, kMostLastSteps = 32;

}  // namespace

CallNote Group::describe(const Record* record) const {
  if (!record) return {};
  const std::string file = record->site.file ? *record->site.file : "";
  return {record->seq, record->label->signature, record->peer,           record->label->facts,
          file,        record->site.line,        now() - record->started};
}

Status Group::own_status(const Record* asked) {
  const Op* current = !queue_.empty() ? queue_.front() : live_.empty() ? nullptr : live_.begin()->second.get();
  std::vector<int> waits_for = collective_links_.blockers(runner_.waits());
  if (current && !current->seq) waits_for = {current->peer};
  if (current && current->seq && current->released) waits_for = confirmed_.awaited(current->seq);
  waits_for.resize(std::min(waits_for.size(), kMostWaitsTold));
  return {rank,
          expelled_.value_or(Presence::kPresent),
          0,
          called_,
          finished_,
          describe(latest()),
          describe(current),
          describe(asked),
          std::move(waits_for)};
}

// What the peer last said, brought up to now.
Status Group::status_of(int peer) {
  if (peer == rank) return own_status(nullptr);
  Status status = peers_[peer].status;
  status.rank = peer;
  status.silence = std::max(0.0, now() - peers_[peer].heard);
  for (CallNote* call : {&status.last, &status.current}) call->age += status.silence;
  if (peers_[peer].asked && status.presence == Presence::kPresent) status.presence = Presence::kUnanswered;
  return status;
}

std::vector<Status> Group::survey() {
  std::lock_guard lock(lock_);
  std::vector<Status> statuses;
  for (int peer = 0; peer < size; ++peer) statuses.push_back(status_of(peer));
  return statuses;
}

void Group::flag_faults_at(volatile int* flag) {
  std::lock_guard lock(lock_);
  fault_flag_ = flag;
  if (fault_) *flag = 1;
}

bool Group::is_working() {
  std::lock_guard lock(lock_);
  return working();
}

std::shared_ptr<const Fault> Group::fault() {
  std::lock_guard lock(lock_);
  return diagnosis_ends_ == kNever ? fault_ : nullptr;
}

void Group::give_up(Op& op, Fault::Kind kind) {
  // A copy within this rank waits for nobody, so it is left to finish. A receive can still give its message back.
  if (mailbox_.copying(op)) {
    deadlines_.erase({op.started + op.timeout, op.id});
    if (kind == Fault::kCancel && op.call->kind == Call::kReceive && !op.returning) put_back(op);
    return;
  }
  if (mailbox_.withdraw(op)) return end(op, kind == Fault::kTimeout ? Event::kExpired : Event::kWithdrawn);
  op_at_fault_ = op.id;
  diagnose({kind, rank, describe(&op), op.timeout, {}, {own_status(&op)}}, {op.seq}, op.peer);
}

void Group::mismatch(CallId call, const Record* own, int peer) {
  if (!working()) return;
  Fault fault{Fault::kMismatch, rank, describe(own), 0, {}, {own_status(own)}};
  fault.call.seq = call.seq;
  diagnose(std::move(fault), call, peer);
}

// A peer's news can overtake the data that it sent first, and should not fail a call that lacks nothing more.
void Group::finish_what_has_come() {
  for (size_t steps = 0; steps < kMostLastSteps && working() && pump();) ++steps;
}

void Group::break_for(int peer, int origin) {
  if (!working()) return;
  halt({Fault::kLost, origin, describe(queue_.empty() ? nullptr : queue_.front()), 0, {}, {status_of(peer)}});
  settle();
}

void Group::break_with(std::string reason) {
  if (!working()) return;
  halt({Fault::kAbort, rank, {}, 0, std::move(reason), {}});
  conclude();
}

void Group::abort(std::string reason) {
  Visit visit(*this);
  break_with(std::move(reason));
}

// Asks one peer, or with -1 all of them, what it called. Their engines answer, so no GIL is needed.
void Group::diagnose(Fault fault, CallId call, int only) {
  halt(std::move(fault));
  diagnosis_ends_ = now() + kDiagnosisTime;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank || (only >= 0 && peer != only) || peers_[peer].status.presence != Presence::kPresent) continue;
    post(peer, Frame::kQuery, encode(call));
    peers_[peer].asked = true;
    ++unanswered_;
  }
  if (!unanswered_) conclude();
}

void Group::halt(Fault fault) {
  fault_ = std::make_shared<Fault>(std::move(fault));
  if (fault_flag_) *fault_flag_ = 1;
  collective_links_.recall_loans();
  runner_.reset();
  mailbox_.reset();
  queue_.clear();
  held_ = 0;
  deadlines_.clear();
}

void Group::conclude() {
  if (std::exchange(diagnosis_ends_, kNever) != kNever) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank && (fault_->call.seq || peer == fault_->call.peer)) fault_->statuses.push_back(status_of(peer));
      peers_[peer].asked = false;
    }
  }
  tell_all(Frame::kFault, encode(*fault_));
  fault_told_ = true;
  settle();
}

void Group::settle() {
  port_->push({Event::kBroken, id});
  for (auto at = live_.begin(); at != live_.end();) {
    if (Op& op = *(at++)->second; !op.ready || op.released) end(op, Event::kFailed);
  }
}

}  // namespace aiocoll
