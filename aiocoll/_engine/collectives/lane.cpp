#include "collectives/lane.h"

namespace aiocoll {

bool Lane::advance(Op*& done) {
  Op& op = *next();
  if (!runner_.running()) runner_.begin(op);
  const bool moved = runner_.finished() || runner_.advance();
  if (runner_.finished()) {
    runner_.reset();
    done = op.backend ? queue_[ready_++] : take_first();
  }
  return moved;
}

Op* Lane::take_confirmed(uint64_t place) {
  return ready_ && queue_.front()->place <= place ? (--ready_, take_first()) : nullptr;
}

Op* Lane::take_first() {
  Op* op = queue_.front();
  queue_.pop_front();
  finished_ = op->place;
  return op;
}

void Lane::halt() {
  runner_.reset();
  queue_.clear();
  ready_ = 0;
}

const Op* Lane::at(uint64_t place) const {
  const bool is_queued = !queue_.empty() && place >= queue_.front()->place && place <= queue_.back()->place;
  return is_queued ? queue_[place - queue_.front()->place] : nullptr;
}

}  // namespace aiocoll
