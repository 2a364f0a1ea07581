// The number that every rank has reached, spread by dissemination: at level k a rank tells the one 2^k ahead the least
// that it knows of itself and the 2^k - 1 ranks behind. Numbers only grow, so one message covers many. No I/O.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "base/base.h"

namespace aiocoll {

class Watermark {
 public:
  Watermark(int rank, int size) : rank_(rank), size_(size), levels_(std::bit_width<unsigned>(size - 1)) {}

  // These two record how far this rank has come, and what it has been told at a level.
  void reach(uint64_t number) { own_ = std::max(own_, number); }
  void hear(size_t level, uint64_t number) { levels_[level].heard = number; }
  // Calls tell(peer, number) with whatever is new, and returns what all have reached.
  uint64_t spread(auto tell) {
    uint64_t least = own_;
    for (size_t k = 0; k < levels_.size(); ++k) {
      if (least > levels_[k].told) tell((rank_ + (1 << k)) % size_, levels_[k].told = least);
      least = std::min(least, levels_[k].heard);
    }
    return least;
  }

  uint64_t own() const { return own_; }
  size_t levels() const { return levels_.size(); }
  // The peer from which this rank hears at a level, and whether that has yet to confirm this rank's own number.
  int source(size_t level) const { return (rank_ - (1 << level) + size_) % size_; }
  bool awaits(size_t level) const { return levels_[level].heard < own_; }
  // The peers that have yet to confirm a number.
  std::vector<int> awaited(uint64_t number) const;

 private:
  struct Level {
    uint64_t heard = 0, told = 0;
  };
  const int rank_, size_;
  uint64_t own_ = 0;
  std::vector<Level> levels_;
};

}  // namespace aiocoll
