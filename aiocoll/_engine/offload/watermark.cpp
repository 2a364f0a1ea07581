#include "offload/watermark.h"

namespace aiocoll {

std::vector<int> Watermark::awaited(uint64_t number) const {
  std::vector<int> peers;
  for (size_t k = 0; k < levels_.size(); ++k) {
    if (levels_[k].heard < number) peers.push_back(source(k));
  }
  return peers;
}

}  // namespace aiocoll
