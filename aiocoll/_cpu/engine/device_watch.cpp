#include "device_watch.h"

#include <sys/prctl.h>

namespace aiocoll {
namespace {

constexpr int kNotReady = 600;  // CUDA_ERROR_NOT_READY
// After spinning, it sleeps for a share of what it has waited: so it is late by that share at most.
constexpr Seconds kSpin = 100e-6, kLongestPause = 1e-3;
constexpr double kShare = 1.0 / 16;

}  // namespace

std::vector<StreamProgress> watch_device(Port& port, EventQuery query,
                                         const std::vector<std::vector<uintptr_t>>& streams, Seconds time) {
  // By default, Linux lets a sleep last 50 microseconds longer.
  [[maybe_unused]] thread_local const int punctual = prctl(PR_SET_TIMERSLACK, 1000);
  std::vector<StreamProgress> progress(streams.size());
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
    const bool spins = waited < kSpin && !streams.empty();
    if (port.wait(spins ? 0 : streams.empty() ? time : std::min(waited * kShare, kLongestPause))) return progress;
    if (spins) relax(waited);
  }
}

}  // namespace aiocoll
