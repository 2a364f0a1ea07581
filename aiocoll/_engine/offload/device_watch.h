// Waits for a GPU's kernels and for a queue at once, without the GIL. CUDA offers no descriptor to sleep on, so it
// polls.
#pragma once

#include "calls/backend_queue.h"

namespace aiocoll {

using EventQuery = int (*)(uintptr_t event);  // cuEventQuery, which Python has found

using CaptureModeExchange = int (*)(int* mode);  // cuThreadExchangeStreamCaptureMode

struct StreamProgress {
  size_t finished = 0;
  int error = 0;
};

// Waits until a CUDA event has finished or failed, `queue` has news, or `time` is up. `streams` holds the events of
// each stream, in order.
std::vector<StreamProgress> watch_device(BackendQueue& queue, EventQuery query,
                                         const std::vector<std::vector<uintptr_t>>& streams, Seconds time);

// Spins until an event has finished or failed, or until `deadline`, and says whether it has finished. It is for a
// thread of the program's, whose queries would otherwise spoil a graph that is being captured.
bool await_event(EventQuery query, CaptureModeExchange exchange, uintptr_t event, Seconds deadline);

}  // namespace aiocoll
