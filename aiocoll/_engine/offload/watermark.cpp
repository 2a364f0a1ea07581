#include "offload/watermark.h"

namespace aiocoll {

void Watermark::hear(int peer, uint64_t number) {
  const unsigned behind = (rank_ - peer + size_) % size_;
  if (!std::has_single_bit(behind)) throw ProtocolError("a confirmation came from the wrong rank");
  levels_[std::countr_zero(behind)].heard = number;
}

std::vector<int> Watermark::awaited(uint64_t number) const {
  std::vector<int> peers;
  for (size_t k = 0; k < levels_.size(); ++k) {
    if (levels_[k].heard < number) peers.push_back((rank_ - (1 << k) + size_) % size_);
  }
  return peers;
}

}  // namespace aiocoll
