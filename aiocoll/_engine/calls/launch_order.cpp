#include "calls/launch_order.h"

#include <algorithm>

namespace aiocoll {

uint64_t LaunchOrder::propose(uint64_t call, uint64_t stream) {
  places_[call] = line_.emplace(Key(++clock_, stream, call), false).first;
  return clock_;
}

std::vector<uint64_t> LaunchOrder::decide(uint64_t call, uint64_t time) {
  auto node = line_.extract(places_.at(call));
  places_.erase(call);
  std::get<0>(node.key()) = time;
  node.mapped() = true;
  line_.insert(std::move(node));
  clock_ = std::max(clock_, time);
  return take_due();
}

std::vector<uint64_t> LaunchOrder::withdraw(uint64_t call) {
  if (const auto place = places_.extract(call)) line_.erase(place.mapped());
  return take_due();
}

std::vector<uint64_t> LaunchOrder::take_due() {
  std::vector<uint64_t> due;
  for (; !line_.empty() && line_.begin()->second; line_.erase(line_.begin())) {
    due.push_back(std::get<2>(line_.begin()->first));
  }
  return due;
}

}  // namespace aiocoll
