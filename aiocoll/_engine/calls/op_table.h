// A group's ops from start to end, with their deadlines, and the record of those that have ended.
#pragma once

#include <algorithm>
#include <set>

#include "calls/completion.h"
#include "calls/event_queue.h"

namespace aiocoll {

struct OpCounts {
  uint64_t started = 0, completed = 0, failed = 0, pending = 0;
  Seconds busy = 0;
};

class OpTable {
 public:
  Op& add(std::unique_ptr<Op> op) {
    ++counts_.started;
    const uint64_t id = op->id;
    if (!attempted_) return *live_.emplace_hint(live_.end(), id, std::move(op))->second;
    attempted_.key() = id;
    attempted_.mapped() = std::move(op);
    return *live_.insert(live_.end(), std::move(attempted_))->second;
  }

  // Takes back a receive or a probe that has succeeded.
  Op& revive(const std::shared_ptr<Completion>& completion) {
    std::unique_ptr<Op> op = completion->reopen();
    op->completion = completion;
    const uint64_t id = op->id;
    return *live_.emplace(id, std::move(op)).first->second;
  }

  // Nothing else in the group may point to the op or to its arrays by now.
  void end(Op& op, Completion::State state) {
    Table::node_type node = live_.extract(op.id);
    if (op.ended == kNever) record(op, state);  // one that puts its message back may have ended before
    if (op.backend && !op.ready) op.backend->withdraw(op);
    const bool succeeded = state == Completion::kSucceeded;
    if (attempting(op) && succeeded && op.blobs.empty() && !op.announced) {
      attempting_ = 0;
      attempted_ = std::move(node);
      return;
    }
    clear_deadline(op);
    if (!succeeded) op.blobs.clear();
    std::exchange(op.completion, {})->end(state, std::move(node.mapped()));
  }

  void end_if(Completion::State state, auto chosen) {
    for (auto at = live_.begin(); at != live_.end();) {
      if (Op& op = *(at++)->second; chosen(op)) end(op, state);
    }
  }

  // A caller first tries to finish its op itself. If that succeeds, end_attempt() gives the op back, and its
  // completion hears nothing.
  void begin_attempt(const Op& op) { attempting_ = op.id; }
  bool attempting(const Op& op) const { return op.id == attempting_; }
  std::unique_ptr<Op> end_attempt() { return std::exchange(attempting_, 0) ? nullptr : std::move(attempted_.mapped()); }

  void set_deadline(const Op& op) { deadlines_.emplace(op.started + op.timeout, op.id); }
  void clear_deadline(const Op& op) { deadlines_.erase({op.started + op.timeout, op.id}); }
  void clear_deadlines() { deadlines_.clear(); }
  Seconds next_deadline() const { return deadlines_.empty() ? kNever : deadlines_.begin()->first; }
  Op* overdue(Seconds time) const { return next_deadline() <= time ? live(deadlines_.begin()->second) : nullptr; }

  // These give null if there is none. The last two look among the ops that have ended too.
  Op* live(uint64_t id) const {
    const auto found = live_.find(id);
    return found == live_.end() ? nullptr : found->second.get();
  }

  const Op* oldest() const { return live_.empty() ? nullptr : live_.begin()->second.get(); }

  const Record* latest() const {
    const Record* ended = recorded_ ? &history_[(recorded_ - 1) % kHistory] : nullptr;
    const Record* live = live_.empty() ? nullptr : live_.rbegin()->second.get();
    return live && (!ended || live->started > ended->started) ? live : ended;
  }

  const Record* find(CallId call) const {
    const auto fits = [&](const Record& record) {
      return record.seq == call.seq && (call.seq || record.label->signature == call.signature);
    };
    for (size_t back = 1; back <= history_.size(); ++back) {
      if (const Record& record = history_[(recorded_ - back) % kHistory]; fits(record)) return &record;
    }
    const auto found = std::ranges::find_if(live_, [&](auto& entry) { return fits(*entry.second); });
    return found == live_.end() ? nullptr : found->second.get();
  }

  bool empty() const { return live_.empty(); }

  std::vector<Record> history() const {
    std::vector<Record> records = history_;
    for (const auto& [id, op] : live_) {
      if (op->ended == kNever) records.push_back(*op);
    }
    std::ranges::sort(records, {}, &Record::started);
    return records;
  }

  OpCounts counts() const { return {counts_.started, counts_.completed, counts_.failed, live_.size(), counts_.busy}; }

 private:
  static constexpr size_t kHistory = 1024;

  void record(Op& op, Completion::State state) {
    op.ended = now();
    op.failed = state != Completion::kSucceeded;
    ++(op.failed ? counts_.failed : counts_.completed);
    counts_.busy += op.ended - op.started;
    if (history_.size() < kHistory) history_.emplace_back();
    history_[recorded_++ % kHistory] = op;
  }

  using Table = std::map<uint64_t, std::unique_ptr<Op>>;
  Table live_;
  Table::node_type attempted_;  // of the last op that succeeded on the spot, to be used for the next
  std::set<std::pair<Seconds, uint64_t>> deadlines_;
  std::vector<Record> history_;  // a ring
  size_t recorded_ = 0;
  uint64_t attempting_ = 0;
  OpCounts counts_;
};

}  // namespace aiocoll
