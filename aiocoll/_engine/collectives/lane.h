// Collectives that run one after another, over links of their own. A group has one lane for the calls that are in the
// order in which they were made, and one for the keyed, so that neither kind waits for a caller of the other.
#pragma once

#include "collectives/runner.h"

namespace aiocoll {

class Lane {
 public:
  explicit Lane(Links& links) : runner_(links) {}

  // Gives the op the next place.
  void add(Op& op) {
    op.place = ++called_;
    queue_.push_back(&op);
  }
  // The op for the links to work on. Only a backend's may begin before those ahead have ended: it keeps their order.
  Op* next() const {
    if (ready_ == queue_.size() || queue_[ready_]->phase == Op::Phase::kHeld) return nullptr;
    return !ready_ || queue_[ready_]->call->ordered ? queue_[ready_] : nullptr;
  }
  // Moves that op, and says whether anything moved. It is `done` once the links have done their part.
  bool advance(Op*& done);
  // Takes out the first op if its backend has it, and every rank has confirmed its place. Otherwise gives null.
  Op* take_confirmed(uint64_t place);
  void halt();
  void close() { runner_.free_memory(); }

  const Op* first() const { return queue_.empty() ? nullptr : queue_.front(); }
  const Op* at(uint64_t place) const;
  bool any_with_backend() const { return ready_; }
  bool running() const { return runner_.running(); }
  const std::vector<Wait>& waits() const { return runner_.waits(); }
  uint64_t called() const { return called_; }
  uint64_t finished() const { return finished_; }

 private:
  Op* take_first();

  Runner runner_;
  std::deque<Op*> queue_;
  size_t ready_ = 0;  // how many at its front are with their backend
  uint64_t called_ = 0, finished_ = 0;
};

}  // namespace aiocoll
