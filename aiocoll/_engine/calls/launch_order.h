// Gives calls an order that every rank agrees with, by Skeen's algorithm for atomic multicast: those of all groups on
// one GPU, or a group's keyed calls. No I/O and no lock.
//
// Each rank of a call proposes a time from its own logical clock, and the call's time is the latest of those. A call is
// due once no other can still get an earlier time. Ranks propose only when all have made the call, so nothing here
// waits for a caller. Equal times are told apart by the stream, whose own calls never have equal times.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <tuple>
#include <unordered_map>
#include <vector>

namespace aiocoll {

class LaunchOrder {
 public:
  // Puts a call in line, and gives this rank's time for it.
  uint64_t propose(uint64_t call, uint64_t stream);
  // These two fix a call's time or take it out of line, and return the calls that have become due, in order.
  std::vector<uint64_t> decide(uint64_t call, uint64_t time);
  std::vector<uint64_t> withdraw(uint64_t call);

 private:
  using Key = std::tuple<uint64_t, uint64_t, uint64_t>;  // time, stream, call
  using Line = std::map<Key, bool>;                      // whether the time is decided

  std::vector<uint64_t> take_due();

  uint64_t clock_ = 0;
  Line line_;
  std::unordered_map<uint64_t, Line::iterator> places_;  // of the undecided
};

}  // namespace aiocoll
