// How long a rank looks for a peer's answer before it sleeps.
#pragma once

#include <array>

#include "base/base.h"

namespace aiocoll {

// As in pacing.py.
struct Pacing {
  Seconds spin, longest_wait, hold, grace, turn;
};

// Polling pays if the answer comes meanwhile, and only the recent waits can tell whether it will.
class PollWindow {
 public:
  explicit PollWindow(const Pacing& pacing) : pacing_(pacing), seconds_(pacing.spin) {}
  Seconds seconds() const { return seconds_; }
  void note_wait(Seconds waited) {
    if (waited > pacing_.spin / 2) note_long_wait(waited);
  }

 private:
  void note_long_wait(Seconds waited);

  const Pacing pacing_;
  Seconds seconds_;
  std::array<Seconds, 8> waits_{};  // a ring
  size_t noted_ = 0;
};

}  // namespace aiocoll
