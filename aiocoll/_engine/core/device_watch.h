// Waits for a GPU's kernels and for a queue at once, without the GIL. CUDA offers no descriptor to sleep on, so it
// polls.
#pragma once

#include "core/event_queue.h"

namespace aiocoll {

using EventQuery = int (*)(uintptr_t event);  // cuEventQuery, which Python has found

struct StreamProgress {
  size_t finished = 0;
  int error = 0;
};

// `streams` holds each one's events, in order. Returns once one has finished or failed, `queue` has news, or `time` is
// up.
std::vector<StreamProgress> watch_device(EventQueue& queue, EventQuery query,
                                         const std::vector<std::vector<uintptr_t>>& streams, Seconds time);

}  // namespace aiocoll
