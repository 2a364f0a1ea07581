#include "core/event_queue.h"

#include <sys/eventfd.h>

namespace aiocoll {

int EventQueue::fd() {
  std::lock_guard lock(mutex_);
  if (!bell_) bell_ = Fd(checked(eventfd(!events_.empty(), EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
  return bell_.get();
}

void EventQueue::close() {
  std::lock_guard lock(mutex_);
  bell_ = Fd();
}

void EventQueue::push(Event event) {
  std::unique_lock lock(mutex_);
  if (event.receive) receives_.emplace_hint(receives_.end(), event.id, events_.size());
  events_.push_back(std::move(event));
  if (events_.size() > 1) return;  // one wake-up serves all that pile up
  const int bell = bell_.get();
  lock.unlock();
  if (bell >= 0) eventfd_write(bell, 1);
  arrived_.notify_one();
}

bool EventQueue::wait(Seconds time) {
  std::unique_lock lock(mutex_);
  if (time <= 0) return !events_.empty();
  return arrived_.wait_for(lock, std::chrono::duration<Seconds>(time), [&] { return !events_.empty(); });
}

std::optional<Event> EventQueue::recall(uint64_t id) {
  std::lock_guard lock(mutex_);
  const auto found = receives_.extract(id);
  if (!found) return {};
  return std::exchange(events_[found.mapped()], Event::blank());
}

void Op::propose() { launch_time = std::max(launch_time, backend->propose(*this)); }

uint64_t EventQueue::propose(const Op& op) {
  std::lock_guard lock(order_mutex_);
  return order_.propose(op.id, op.call->stream);
}

void EventQueue::hand_over(const Op& op) {
  if (!op.call->ordered) return push({Event::kReady, op.id});
  std::lock_guard lock(order_mutex_);
  for (uint64_t id : order_.decide(op.id, op.launch_time)) push({Event::kReady, id});
}

void EventQueue::withdraw(const Op& op) {
  std::lock_guard lock(order_mutex_);
  push({Event::kWithdrawn, op.id});
  for (uint64_t id : order_.withdraw(op.id)) push({Event::kReady, id});
}

std::vector<Event> EventQueue::take() {
  std::lock_guard lock(mutex_);
  receives_.clear();
  if (eventfd_t count; bell_) eventfd_read(bell_.get(), &count);
  return std::exchange(events_, {});
}

}  // namespace aiocoll
