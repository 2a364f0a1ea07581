#include "calls/op_table.h"

#include <algorithm>

namespace aiocoll {

constexpr size_t kHistory = 1024;
constexpr size_t kLittle = 64 << 10;  // a message up to this size waits for no step of this rank's

Op& OpTable::add(std::unique_ptr<Op> op) {
  ++counts_.started;
  if (op->call->kind == Call::kCollective && !collectives_++) waiting_since_ = op->started;
  const uint64_t id = newest_ = op->id;
  if (!attempted_) return *live_.emplace_hint(live_.end(), id, std::move(op))->second;
  attempted_.key() = id;
  attempted_.mapped() = std::move(op);
  return *live_.insert(live_.end(), std::move(attempted_))->second;
}

Op& OpTable::revive(const std::shared_ptr<Completion>& completion) {
  std::unique_ptr<Op> op = completion->reopen();
  op->completion = completion;
  const uint64_t id = op->id;
  return *live_.emplace(id, std::move(op)).first->second;
}

void OpTable::end(Op& op, Completion::State state) {
  Table::node_type node = live_.extract(op.id);
  if (op.ended == kNever) record(op, state);  // one that put its message back, or was detached, has ended before
  left_running_ -= std::exchange(op.left_running, false);
  if (op.backend && !op.handed_over()) op.backend->withdraw(op);
  const bool succeeded = state == Completion::kSucceeded;
  if (attempting(op) && succeeded) {
    attempting_ = 0;
    attempted_ = std::move(node);
    return;
  }
  clear_deadline(op);
  if (!succeeded) op.blobs.clear();
  std::exchange(op.completion, {})->end(state, std::move(node.mapped()));
}

void OpTable::detach(Op& op, Completion::State state) {
  op.copy_arrays();
  record(op, state);
  clear_deadline(op);
  auto remains = std::make_unique<Op>(static_cast<Record&>(op), static_cast<Progress&>(op), op.id, op.call);
  std::exchange(op.completion, std::make_shared<Completion>())->end(state, std::move(remains));
}

void OpTable::postpone_deadline(Op& op, Seconds from_now) {
  clear_deadline(op);
  op.timeout = now() - op.started + from_now;
  set_deadline(op);
}

void OpTable::leave_running(Op& op) {
  left_running_ += op.left_running =
      op.call->kind == Call::kCollective || std::max(op.in.size(), op.out.size()) > kLittle;
}

void OpTable::note_visit(Seconds time) {
  bool soon = true;
  for (auto at = live_.rbegin(); at != live_.rend() && at->second->left_at != kNever; ++at) {
    Op& op = *at->second;
    Site& site = *op.site;
    soon &= std::exchange(time, op.started) - std::exchange(op.left_at, kNever) < kSoon;
    site.waits_soon.store(soon, std::memory_order_relaxed);
    const int times = soon && op.id == newest_ ? std::min(site.waited_directly + 1, 1000) : 0;
    site.waited_directly.store(times, std::memory_order_relaxed);
  }
}

Op* OpTable::live(uint64_t id) const {
  const auto found = live_.find(id);
  return found == live_.end() ? nullptr : found->second.get();
}

const Record* OpTable::latest() const {
  const Record* ended = recorded_ ? &history_[(recorded_ - 1) % kHistory] : nullptr;
  const Record* live = live_.empty() ? nullptr : live_.rbegin()->second.get();
  return live && (!ended || live->started > ended->started) ? live : ended;
}

const Record* OpTable::find(CallId call) const {
  const auto fits = [&](const Record& record) {
    return record.seq == call.seq && (call.seq || record.signature() == call.signature);
  };
  for (size_t back = 1; back <= history_.size(); ++back) {
    if (const Record& record = history_[(recorded_ - back) % kHistory]; fits(record)) return &record;
  }
  const auto found = std::ranges::find_if(live_, [&](auto& entry) { return fits(*entry.second); });
  return found == live_.end() ? nullptr : found->second.get();
}

std::vector<Record> OpTable::history(bool ended_too) const {
  std::vector<Record> records = ended_too ? history_ : std::vector<Record>();
  for (const auto& [id, op] : live_) {
    if (op->ended == kNever) records.push_back(*op);
  }
  std::ranges::sort(records, {}, &Record::started);
  return records;
}

OpCounts OpTable::counts() const {
  OpCounts counts = counts_;
  counts.pending = live_.size();
  if (collectives_) counts.waited += now() - waiting_since_;
  return counts;
}

void OpTable::record(Op& op, Completion::State state) {
  op.ended = now();
  op.failed = state != Completion::kSucceeded;
  ++(op.failed ? counts_.failed : counts_.completed);
  counts_.busy += op.ended - op.started;
  if (op.call->kind == Call::kCollective) {
    if (!--collectives_) counts_.waited += op.ended - waiting_since_;
  } else if (op.call->kind != Call::kSend) {
    counts_.receiving += op.ended - op.started;
  }
  if (!op.failed) counts_.offloaded_bytes += op.call->offloaded_bytes;
  if (history_.size() < kHistory) history_.emplace_back();
  history_[recorded_++ % kHistory] = op;
}

}  // namespace aiocoll
