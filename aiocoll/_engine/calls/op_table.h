// A group's ops from start to end, with their deadlines, and the record of those that have ended.
#pragma once

#include <set>

#include "calls/backend_queue.h"
#include "calls/completion.h"

namespace aiocoll {

constexpr Seconds kSoon = 200e-6;  // what the engine's thread could do in less would not repay waking it

struct OpCounts {
  uint64_t started = 0, completed = 0, failed = 0, pending = 0;
  uint64_t offloaded_bytes = 0;
  Seconds busy = 0, receiving = 0;  // summed over the calls that have ended, and over the receives among them
  Seconds waited = 0;               // with any collective in flight
};

class OpTable {
 public:
  Op& add(std::unique_ptr<Op> op);
  // Takes back a receive or a probe that has succeeded.
  Op& revive(const std::shared_ptr<Completion>& completion);
  // Ends an op. Nothing else in the group may point to it or to its arrays by now.
  void end(Op& op, Completion::State state);
  // Ends an op for its caller. It goes on for the peers, with copies of its arrays.
  void detach(Op& op, Completion::State state);
  void for_each(auto visit) const {
    for (const auto& [id, op] : live_) visit(*op);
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

  // Someone has come to move the ops on. Notes at each new one's site how soon that was.
  void note_visit(Seconds time);
  // Notes that an op's caller means to do other work meanwhile, if the op has much to gain by that.
  void leave_running(Op& op);
  bool any_left_running() const { return left_running_; }

  void postpone_deadline(Op& op, Seconds from_now);
  void set_deadline(const Op& op) { deadlines_.emplace(op.started + op.timeout, op.id); }
  void clear_deadline(const Op& op) { deadlines_.erase({op.started + op.timeout, op.id}); }
  void clear_deadlines() { deadlines_.clear(); }
  Seconds next_deadline() const { return deadlines_.empty() ? kNever : deadlines_.begin()->first; }
  Op* overdue(Seconds time) const { return next_deadline() <= time ? live(deadlines_.begin()->second) : nullptr; }

  // These give null if there is none. The last two look among the ops that have ended too.
  Op* live(uint64_t id) const;
  const Op* oldest() const { return live_.empty() ? nullptr : live_.begin()->second.get(); }
  const Record* latest() const;
  const Record* find(CallId call) const;
  bool empty() const { return live_.empty(); }
  uint64_t ended() const { return counts_.started - live_.size(); }  // changes whenever one does

  // The ops that have not ended, and perhaps those that lately have, oldest first.
  std::vector<Record> history(bool ended_too) const;
  OpCounts counts() const;

 private:
  void record(Op& op, Completion::State state);

  using Table = std::map<uint64_t, std::unique_ptr<Op>>;
  Table live_;
  Table::node_type attempted_;  // of the last op that succeeded on the spot, to be used for the next
  std::set<std::pair<Seconds, uint64_t>> deadlines_;
  std::vector<Record> history_;  // a ring
  size_t recorded_ = 0, left_running_ = 0;
  uint64_t attempting_ = 0, newest_ = 0;
  OpCounts counts_;
  size_t collectives_ = 0;  // in flight
  Seconds waiting_since_ = 0;
};

}  // namespace aiocoll
