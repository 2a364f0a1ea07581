// Spreads the watermarks of a group's two lanes: the places whose ops every rank's backend has released. It has links
// of its own, so that a caller can wait for them with no help from the engine's thread. Guarded by the group's lock.
#pragma once

#include <deque>

#include "links/links.h"
#include "offload/watermark.h"

namespace aiocoll {

class Confirmer {
 public:
  Confirmer(int rank, int size, Links& links) : links_(links), lanes_{Watermark(rank, size), Watermark(rank, size)} {}

  // Notes that this rank's backend has released the ops of a lane up to this place.
  void reach(bool keyed, uint64_t place) { lanes_[keyed].reach(place); }
  // Says whether anything moved. Throws ProtocolError.
  bool advance();

  // The place that all ranks have confirmed, and of which this rank has passed on all that it must.
  uint64_t confirmed(bool keyed) const { return confirmed_[keyed]; }
  bool busy() const { return lanes_[0].own() > confirmed_[0] || lanes_[1].own() > confirmed_[1]; }
  std::vector<int> awaited(bool keyed, uint64_t place) const { return lanes_[keyed].awaited(place); }
  const std::vector<Wait>& waits() const { return waits_; }

 private:
  void read(size_t level);
  void write();

  Links& links_;
  std::array<Watermark, 2> lanes_;
  std::array<uint64_t, 2> confirmed_{};
  std::deque<std::pair<int, Header>> unsent_;  // each with its peer
  std::vector<Wait> waits_;
};

}  // namespace aiocoll
