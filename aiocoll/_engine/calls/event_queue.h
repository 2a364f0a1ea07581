// Tells a backend which of its operations it may run.
#pragma once

#include <condition_variable>

#include "calls/launch_order.h"
#include "calls/op.h"

namespace aiocoll {

struct Event {
  enum Kind {
    kWithdrawn,
    kReady,
  };
  Kind kind;
  uint64_t id;

  static Event blank() { return {kWithdrawn, 0}; }  // for nobody: it only wakes the reader
};

// Any thread may push. One reader waits, and takes the events.
class EventQueue {
 public:
  void push(Event event) {
    std::unique_lock lock(mutex_);
    events_.push_back(std::move(event));
    if (events_.size() > 1) return;  // one wake-up serves all that pile up
    lock.unlock();
    arrived_.notify_one();
  }

  bool wait(Seconds time) {
    std::unique_lock lock(mutex_);
    if (time <= 0) return !events_.empty();
    return arrived_.wait_for(lock, std::chrono::duration<Seconds>(time), [&] { return !events_.empty(); });
  }

  std::vector<Event> take() {
    std::lock_guard lock(mutex_);
    return std::exchange(events_, {});
  }

  // On a backend's queue. An op that is handed over arrives at once or, if it is ordered, in its turn.
  uint64_t propose(const Op& op) {
    std::lock_guard lock(order_mutex_);
    return order_.propose(op.id, op.call->stream);
  }

  void hand_over(const Op& op) {
    if (!op.call->ordered) return push({Event::kReady, op.id});
    std::lock_guard lock(order_mutex_);
    for (uint64_t id : order_.decide(op.id, op.launch_time)) push({Event::kReady, id});
  }

  void withdraw(const Op& op) {
    std::lock_guard lock(order_mutex_);
    push({Event::kWithdrawn, op.id});
    for (uint64_t id : order_.withdraw(op.id)) push({Event::kReady, id});
  }

 private:
  std::mutex order_mutex_;  // taken before the other
  LaunchOrder order_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Event> events_;
};

inline void Op::propose() { launch_time = std::max(launch_time, backend->propose(*this)); }

}  // namespace aiocoll
