#include "calls/completion.h"

#include <sys/eventfd.h>

namespace aiocoll {

int CompletionQueue::fd() {
  std::lock_guard lock(mutex_);
  if (!bell_) bell_ = std::make_shared<Fd>(checked(eventfd(rung_, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
  return bell_->get();
}

void CompletionQueue::close() {
  std::lock_guard lock(mutex_);
  bell_.reset();
}

void CompletionQueue::push(Entry entry) {
  std::unique_lock lock(mutex_);
  entries_.push_back(entry);
  ring(lock);
}

void CompletionQueue::ring() {
  if (rung_) return;
  std::unique_lock lock(mutex_);
  ring(lock);
}

void CompletionQueue::put_back(Entry entry) {
  std::lock_guard lock(mutex_);
  entries_.push_front(entry);
}

CompletionQueue::Entry CompletionQueue::peek() {
  std::lock_guard lock(mutex_);
  return entries_.empty() ? nullptr : entries_.front();
}

CompletionQueue::Entry CompletionQueue::pop() {
  std::lock_guard lock(mutex_);
  if (entries_.empty()) return nullptr;
  const Entry entry = entries_.front();
  entries_.pop_front();
  return entry;
}

size_t CompletionQueue::size() {
  std::lock_guard lock(mutex_);
  return entries_.size();
}

void CompletionQueue::wait(Seconds time) {
  std::unique_lock lock(mutex_);
  arrived_.wait_for(lock, std::chrono::duration<Seconds>(time), [&] { return !entries_.empty(); });
}

// A ring can land after its entry was taken, so the bell is read whether or not it is thought to have rung.
void CompletionQueue::hush() {
  std::lock_guard lock(mutex_);
  if (!entries_.empty()) return;
  if (eventfd_t count; bell_) eventfd_read(bell_->get(), &count);
  rung_ = false;
}

// Outside the lock, which the reader needs as soon as it wakes. One ring serves all the entries that pile up.
void CompletionQueue::ring(std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<Fd> bell = rung_ ? nullptr : bell_;
  rung_.store(true, std::memory_order_relaxed);
  lock.unlock();
  if (bell) eventfd_write(bell->get(), 1);
  arrived_.notify_one();
}

void Completion::end(State state, std::unique_ptr<Op> op) {
  op_ = std::move(op);
  advance(state);
}

void Completion::mark_launched() { advance(kLaunched); }

bool Completion::can_reopen() const { return state_ == kSucceeded && op_ && op_->call->revocable(); }

std::unique_ptr<Op> Completion::reopen() {
  std::lock_guard lock(mutex_);
  state_ = kRunning;
  return std::move(op_);
}

bool Completion::wait(State least, Seconds time) {
  std::unique_lock lock(mutex_);
  return advanced_.wait_for(lock, std::chrono::duration<Seconds>(time), [&] { return state_ >= least; });
}

void Completion::report_to(State least, std::shared_ptr<CompletionQueue> queue, CompletionQueue::Entry entry) {
  std::lock_guard lock(mutex_);
  if (state_ >= least) return queue->push(entry);
  listeners_.push_back({least, std::move(queue), entry});
}

// Under the lock, so that whoever sees the state by waiting also finds the entries in their queues.
void Completion::advance(State state) {
  std::unique_lock lock(mutex_);
  if (ended()) return;
  state_ = state;
  std::erase_if(listeners_, [&](const Listener& listener) {
    if (state < listener.least) return false;
    listener.queue->push(listener.entry);
    return true;
  });
  lock.unlock();
  advanced_.notify_all();
}

}  // namespace aiocoll
