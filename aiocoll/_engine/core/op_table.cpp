#include "core/op_table.h"

#include <algorithm>

namespace aiocoll {

constexpr size_t kHistory = 1024;

CallInfo describe(const Record* record) {
  if (!record) return {};
  const auto& [seq, peer, label, site, started, ended, failed] = *record;
  return {seq, label->signature, peer, label->summary, site.file ? *site.file : "", site.line, now() - started};
}

Op& OpTable::add(std::unique_ptr<Op> op) {
  const uint64_t id = op->id;
  Op& added = *live_.emplace_hint(live_.end(), id, std::move(op))->second;
  ++counts_.started;
  return added;
}

Op* OpTable::revive(uint64_t id, const std::shared_ptr<EventQueue>& queue) {
  std::optional<Event> event = queue->recall(id);
  if (!event) return nullptr;
  Op& op = *live_.emplace(id, std::move(event->receive)).first->second;
  op.queue = queue;
  op.blobs = std::move(event->blobs);
  return &op;
}

void OpTable::record(Op& op, Event::Kind kind) {
  op.ended = now();
  op.failed = kind != Event::kDone;
  ++(op.failed ? counts_.failed : counts_.completed);
  counts_.busy += op.ended - op.started;
  if (history_.size() < kHistory) history_.emplace_back();
  history_[recorded_++ % kHistory] = op;
}

void OpTable::end(Op& op, Event::Kind kind) {
  std::unique_ptr<Op> owned = std::move(live_.extract(op.id).mapped());
  if (op.ended == kNever) record(op, kind);  // one that puts its message back may have ended before
  if (op.backend && !op.ready) op.backend->withdraw(op);
  const bool succeeded = kind == Event::kDone;
  if (attempting(op) && succeeded && op.blobs.empty() && !op.announced) {
    attempting_ = 0;
    return;
  }
  clear_deadline(op);
  const std::shared_ptr<EventQueue> queue = std::move(op.queue);
  Event event{kind, op.id, -1, succeeded ? std::move(op.blobs) : Blobs{}, op.at_fault};
  if (succeeded && op.call->kind == Call::kReceive && !op.backend) event.receive = std::move(owned);
  queue->push(std::move(event));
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
    return record.seq == call.seq && (call.seq || record.label->signature == call.signature);
  };
  for (size_t back = 1; back <= history_.size(); ++back) {
    if (const Record& record = history_[(recorded_ - back) % kHistory]; fits(record)) return &record;
  }
  const auto found = std::ranges::find_if(live_, [&](auto& entry) { return fits(*entry.second); });
  return found == live_.end() ? nullptr : found->second.get();
}

std::vector<Record> OpTable::history() const {
  std::vector<Record> records = history_;
  for (const auto& [id, op] : live_) {
    if (op->ended == kNever) records.push_back(*op);
  }
  std::ranges::sort(records, {}, &Record::started);
  return records;
}

OpCounts OpTable::counts() const {
  return {counts_.started, counts_.completed, counts_.failed, live_.size(), counts_.busy};
}

}  // namespace aiocoll
