// Tells a backend which of its operations it may run.
#pragma once

#include <condition_variable>

#include "calls/launch_order.h"
#include "calls/op.h"

namespace aiocoll {

// Safe from any thread. One reader waits, and takes the entries. While it waits it may lend the queue to a caller, who
// then runs its own op. The reader hears of nothing until the queue is back.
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
  void begin_lending();
  // Says whether the reader has the queue. If not, it must await_return().
  bool end_lending();
  void await_return();

  // Says whether the caller has the queue now.
  bool borrow();
  // The first op that is ready, or 0.
  uint64_t first_ready();
  void drop(uint64_t op);
  void give_back();

 private:
  bool has_news() const { return !is_lent_ && !entries_.empty(); }
  void publish(std::unique_lock<std::mutex>& lock, const std::vector<uint64_t>& ready);

  std::mutex mutex_;
  std::condition_variable arrived_;
  LaunchOrder order_;
  std::vector<Entry> entries_;
  bool lends_ = false, is_lent_ = false;
};

}  // namespace aiocoll
