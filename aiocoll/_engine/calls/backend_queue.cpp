#include "calls/backend_queue.h"

namespace aiocoll {

uint64_t BackendQueue::propose(const Op& op) {
  std::lock_guard lock(mutex_);
  return order_.propose(op.id, op.call->stream + op.keyed());  // each lane is a stream
}

void BackendQueue::hand_over(const Op& op) {
  std::unique_lock lock(mutex_);
  publish(lock, op.call->ordered ? order_.decide(op.id, op.launch_time) : std::vector{op.id});
}

void BackendQueue::withdraw(const Op& op) {
  std::unique_lock lock(mutex_);
  entries_.push_back({op.id, false});
  publish(lock, order_.withdraw(op.id));
}

void BackendQueue::interrupt() {
  std::unique_lock lock(mutex_);
  entries_.push_back({0, false});
  publish(lock, {});
}

bool BackendQueue::wait(Seconds time) {
  std::unique_lock lock(mutex_);
  if (time <= 0) return has_news();
  return arrived_.wait_for(lock, std::chrono::duration<Seconds>(time), [&] { return has_news(); });
}

std::vector<BackendQueue::Entry> BackendQueue::take() {
  std::lock_guard lock(mutex_);
  return std::exchange(entries_, {});
}

void BackendQueue::begin_lending() {
  std::lock_guard lock(mutex_);
  lends_ = true;
}

bool BackendQueue::end_lending() {
  std::lock_guard lock(mutex_);
  lends_ = false;
  return !is_lent_;
}

void BackendQueue::await_return() {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [&] { return !is_lent_; });
}

bool BackendQueue::borrow() {
  std::lock_guard lock(mutex_);
  return lends_ && !is_lent_ && std::ranges::none_of(entries_, &Entry::ready) && (is_lent_ = true);
}

uint64_t BackendQueue::first_ready() {
  std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(entries_, &Entry::ready);
  return found == entries_.end() ? 0 : found->op;
}

void BackendQueue::drop(uint64_t op) {
  std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.op == op; });
}

void BackendQueue::give_back() {
  std::unique_lock lock(mutex_);
  is_lent_ = false;
  const bool is_awaited = !lends_ || has_news();
  lock.unlock();
  if (is_awaited) arrived_.notify_one();
}

// Adds the ops that are ready, and wakes the reader outside the lock, which it needs at once.
void BackendQueue::publish(std::unique_lock<std::mutex>& lock, const std::vector<uint64_t>& ready) {
  for (uint64_t op : ready) entries_.push_back({op, true});
  const bool any = has_news();
  lock.unlock();
  if (any) arrived_.notify_one();
}

}  // namespace aiocoll
