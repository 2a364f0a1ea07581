#include "offload/device_watch.h"

#include <sys/prctl.h>

#include <algorithm>

namespace aiocoll {

constexpr int kNotReady = 600, kCaptureRelaxed = 2;  // CUDA_ERROR_NOT_READY, CU_STREAM_CAPTURE_MODE_RELAXED

std::vector<StreamProgress> watch_device(BackendQueue& queue, EventQuery query,
                                         const std::vector<std::vector<uintptr_t>>& streams, Seconds time) {
  // After spinning, it sleeps for a share of what it has waited: so it is late by that share at most.
  constexpr Seconds kSpin = 100e-6, kLongestPause = 1e-3;
  constexpr double kShare = 1.0 / 16;
  // It also sleeps this long for each call that is queued behind the first, so that several are confirmed together.
  // Calls pile up only if they take longer to run than to launch, which is about this long, so the GPU does not run
  // dry.
  constexpr Seconds kPausePerCall = 25e-6;

  // By default, Linux lets a sleep last 50 microseconds longer.
  [[maybe_unused]] thread_local const int punctual = prctl(PR_SET_TIMERSLACK, 1000);
  std::vector<StreamProgress> progress(streams.size());
  Seconds slack = kLongestPause;
  for (const auto& events : streams) slack = std::min(slack, (events.size() - 1) * kPausePerCall);
  for (const Seconds started = now();;) {
    bool changed = false;
    for (size_t i = 0; i < streams.size(); ++i) {
      auto& [finished, error] = progress[i];
      while (finished < streams[i].size() && !(error = query(streams[i][finished]))) ++finished;
      if (error == kNotReady) error = 0;
      changed |= finished || error;
    }
    const Seconds waited = now() - started;
    if (changed || waited >= time) return progress;
    const bool spins = slack == 0 && waited < kSpin;
    const Seconds pause = std::clamp(waited * kShare, slack, kLongestPause);
    if (queue.wait(streams.empty() ? time : spins ? 0 : pause)) return progress;
    if (spins) relax(waited);
  }
}

bool await_event(EventQuery query, CaptureModeExchange exchange, uintptr_t event, Seconds deadline) {
  int mode = kCaptureRelaxed, status;
  exchange(&mode);
  for (const Seconds started = now(); (status = query(event)) == kNotReady && now() < deadline;) relax(now() - started);
  exchange(&mode);
  return !status;
}

}  // namespace aiocoll
