// How news of calls reaches Python: their ends, and that a backend may run them.
#pragma once

#include <sys/eventfd.h>

#include <condition_variable>
#include <deque>
#include <optional>

#include "calls/launch_order.h"
#include "calls/op.h"

namespace aiocoll {

struct Event {
  enum Kind {
    // These end an op.
    kDone,
    kFailed,
    kWithdrawn,
    kExpired,
    // The last that a backend's queue hears of an op, unless that is kWithdrawn.
    kReady,
  };
  Kind kind;
  uint64_t id;
  Blobs blobs;
  bool at_fault = false;        // for kFailed: this op is what broke the group
  std::unique_ptr<Op> receive;  // one that has succeeded, which can be undone until this event is taken
  bool holds_state = false;     // its blobs go to Python uncopied

  static Event blank() { return {kWithdrawn, 0}; }  // for nobody: it only wakes the reader
};

// Any thread may push. One reader takes events, woken through a descriptor or by waiting.
class EventQueue {
 public:
  int fd() {
    std::lock_guard lock(mutex_);
    if (!bell_) bell_ = Fd(checked(eventfd(!events_.empty(), EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
    return bell_.get();
  }

  void close() {
    std::lock_guard lock(mutex_);
    bell_ = Fd();
  }

  void push(Event event) {
    std::unique_lock lock(mutex_);
    if (event.receive) receives_.emplace_hint(receives_.end(), event.id, taken_ + events_.size());
    events_.push_back(std::move(event));
    if (events_.size() > 1) return;  // one wake-up serves all that pile up
    const int bell = bell_.get();
    const auto [relay, id] = std::exchange(relay_, {});
    lock.unlock();
    if (bell >= 0) eventfd_write(bell, 1);
    arrived_.notify_one();
    if (relay) relay->push({Event::kReady, id});
  }

  // Tells `to`, once, when there is something to take here. So one reader can watch many queues, with no descriptors.
  void relay_once(std::shared_ptr<EventQueue> to, uint64_t id) {
    std::unique_lock lock(mutex_);
    if (events_.empty()) {
      relay_ = {std::move(to), id};
    } else {
      lock.unlock();
      to->push({Event::kReady, id});
    }
  }

  bool wait(Seconds time) {
    std::unique_lock lock(mutex_);
    if (time <= 0) return !events_.empty();
    return arrived_.wait_for(lock, std::chrono::duration<Seconds>(time), [&] { return !events_.empty(); });
  }

  // With `one_receive`, those after the first that can be undone are left here, where that is still possible.
  std::vector<Event> take(bool one_receive) {
    std::lock_guard lock(mutex_);
    std::vector<Event> taken;
    while (!events_.empty() && !(one_receive && !taken.empty() && taken.back().receive)) {
      if (events_.front().receive) receives_.erase(events_.front().id);
      taken.push_back(std::move(events_.front()));
      events_.pop_front();
    }
    taken_ += taken.size();
    if (eventfd_t count; bell_ && events_.empty()) eventfd_read(bell_.get(), &count);
    return taken;
  }

  // Takes back the event of a receive that has succeeded, if it is still here.
  std::optional<Event> recall(uint64_t id) {
    std::lock_guard lock(mutex_);
    const auto found = receives_.extract(id);
    if (!found) return {};
    return std::exchange(events_[found.mapped() - taken_], Event::blank());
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
  std::deque<Event> events_;
  size_t taken_ = 0;
  std::map<uint64_t, size_t> receives_;  // where their events are, counting those taken
  Fd bell_;
  std::pair<std::shared_ptr<EventQueue>, uint64_t> relay_;
};

inline void Op::propose() { launch_time = std::max(launch_time, backend->propose(*this)); }

}  // namespace aiocoll
