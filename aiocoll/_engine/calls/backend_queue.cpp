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
  if (time <= 0) return !entries_.empty();
  return arrived_.wait_for(lock, std::chrono::duration<Seconds>(time), [&] { return !entries_.empty(); });
}

std::vector<BackendQueue::Entry> BackendQueue::take() {
  std::lock_guard lock(mutex_);
  return std::exchange(entries_, {});
}

// Adds the ops that are ready, and wakes the reader outside the lock, which it needs at once.
void BackendQueue::publish(std::unique_lock<std::mutex>& lock, const std::vector<uint64_t>& ready) {
  for (uint64_t op : ready) entries_.push_back({op, true});
  const bool any = !entries_.empty();
  lock.unlock();
  if (any) arrived_.notify_one();
}

}  // namespace aiocoll
