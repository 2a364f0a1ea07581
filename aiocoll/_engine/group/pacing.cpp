#include "group/pacing.h"

#include <algorithm>
#include <span>

namespace aiocoll {

void PollWindow::note_long_wait(Seconds waited) {
  waits_[noted_++ % waits_.size()] = waited;
  const std::span recent(waits_.data(), std::min(noted_, waits_.size()));
  size_t too_long = 0;
  Seconds longest = 0;
  for (const Seconds wait : recent)
    wait > pacing_.longest_wait ? void(++too_long) : void(longest = std::max(longest, wait));
  // Requests that come at random must not keep a core busy because a few of them happen to come close together.
  const bool pays = 4 * too_long <= recent.size();
  seconds_ = std::max(pacing_.spin, pays ? std::min(2 * longest, pacing_.longest_wait) : 0);
}

}  // namespace aiocoll
