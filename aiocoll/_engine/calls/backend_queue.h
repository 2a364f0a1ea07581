// Tells a backend which of its operations it may run.
#pragma once

#include <condition_variable>

#include "calls/launch_order.h"
#include "calls/op.h"

namespace aiocoll {

// Safe from any thread. One reader waits, and takes the entries.
class BackendQueue {
 public:
  struct Entry {
    uint64_t op;
    bool ready;  // or else withdrawn
  };

  // Gives this rank's launch time for an op that is ordered.
  uint64_t propose(const Op& op);
  // Makes an op ready: at once or, if it is ordered, in its turn.
  void hand_over(const Op& op);
  // Says that an op has ended without being handed over.
  void withdraw(const Op& op);
  // Wakes the reader, with an entry for no op.
  void interrupt();

  // Waits for an entry, and says whether there is one.
  bool wait(Seconds time);
  std::vector<Entry> take();

 private:
  void publish(std::unique_lock<std::mutex>& lock, const std::vector<uint64_t>& ready);

  std::mutex mutex_;
  std::condition_variable arrived_;
  LaunchOrder order_;
  std::vector<Entry> entries_;
};

}  // namespace aiocoll
