// Chooses between two ways to copy by timing both as they are used. Which is faster depends on the processor, and on
// where the scheduler has put this thread and its reader, which can change at any time.
#pragma once

#include <algorithm>

#include "base/base.h"

namespace aiocoll {

class CopyRace {
 public:
  static constexpr size_t kSmallestTimed = 16 << 10;

  // Streaming must win by the factor `handicap`, for what it costs a later reader.
  constexpr explicit CopyRace(double handicap) : handicap_(handicap) {}

  // Calls copy(streaming), which says whether to write past the caches.
  void run(size_t size, auto copy) {
    constexpr size_t kTryOtherEvery[2] = {256, 32};  // a needless streamed write slows the reader too
    constexpr double kFastestRise = 1.5;             // so that one interruption decides nothing
    if (size < kSmallestTimed) return copy(false);
    const bool better = cost_[false] > handicap_ * cost_[true];
    const bool streaming = better != (++copies_ % kTryOtherEvery[better] == 0);
    const Seconds started = now();
    copy(streaming);
    cost_[streaming] = std::min((now() - started) / size, kFastestRise * cost_[streaming] + 1e-12);
  }

 private:
  double handicap_;
  Seconds cost_[2] = {1e-9, 1e-9};  // of a byte, written to the cache or streamed
  uint64_t copies_ = 0;
};

}  // namespace aiocoll
