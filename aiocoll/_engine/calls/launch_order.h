// Gives the calls of all groups on one GPU an order that every rank agrees with, by Skeen's algorithm for atomic
// multicast. No I/O and no lock.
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
  uint64_t propose(uint64_t call, uint64_t stream) {
    places_[call] = line_.emplace(Key(++clock_, stream, call), false).first;
    return clock_;
  }

  // These two return the calls that have become due, in order.
  std::vector<uint64_t> decide(uint64_t call, uint64_t time) {
    auto node = line_.extract(places_.at(call));
    places_.erase(call);
    std::get<0>(node.key()) = time;
    node.mapped() = true;
    line_.insert(std::move(node));
    clock_ = std::max(clock_, time);
    return take_due();
  }

  std::vector<uint64_t> withdraw(uint64_t call) {
    if (const auto place = places_.extract(call)) line_.erase(place.mapped());
    return take_due();
  }

 private:
  using Key = std::tuple<uint64_t, uint64_t, uint64_t>;  // time, stream, call
  using Line = std::map<Key, bool>;                      // whether the time is decided

  std::vector<uint64_t> take_due() {
    std::vector<uint64_t> due;
    for (; !line_.empty() && line_.begin()->second; line_.erase(line_.begin())) {
      due.push_back(std::get<2>(line_.begin()->first));
    }
    return due;
  }

  uint64_t clock_ = 0;
  Line line_;
  std::unordered_map<uint64_t, Line::iterator> places_;  // of the undecided
};

}  // namespace aiocoll
