// Waits for a GPU's kernels and for a queue at once, without the GIL. CUDA offers no descriptor to sleep on, so it
// polls.
#pragma once

#include "calls/backend_queue.h"

namespace aiocoll {

using EventQuery = int (*)(uintptr_t event);  // cuEventQuery, which Python has found

struct StreamProgress {
  size_t finished = 0;
  int error = 0;
};

// Waits until a CUDA event has finished or failed, `queue` has news, or `time` is up. `streams` holds the events of
// each stream, in order.
std::vector<StreamProgress> watch_device(BackendQueue& queue, EventQuery query,
                                         const std::vector<std::vector<uintptr_t>>& streams, Seconds time);

}  // namespace aiocoll
