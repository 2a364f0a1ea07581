// How the end of a call reaches whoever waits for it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <vector>

#include "calls/op.h"

namespace aiocoll {

// Entries for a loop or a thread of Python's, which wakes through a descriptor or by waiting. The engine never looks
// inside one. Safe from any thread.
class CompletionQueue {
 public:
  using Entry = void*;

  int fd();
  void close();

  void push(Entry entry);
  // Makes the descriptor readable, as a push does. It stays so until hush(), and pushes meanwhile need no system call.
  void ring();
  // Makes the descriptor quiet, unless entries are left.
  void hush();
  void put_back(Entry entry);
  // These two give the first, or null if there is none.
  Entry peek();
  Entry pop();
  size_t size();
  void wait(Seconds time);

 private:
  void ring(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Entry> entries_;
  std::shared_ptr<Fd> bell_;
  std::atomic<bool> rung_ = false;  // written under the lock
};

// The state of one call. It is there to be looked at, not an event to be taken, so that no waiter can lose it or keep
// it from another. Safe from any thread.
class Completion {
 public:
  // From kSucceeded on it has ended, and nothing touches its arrays. Only cancelling a receive or a probe that has
  // succeeded leads back, to kRunning, while its message is put back.
  enum State { kRunning, kLaunched, kSucceeded, kFailed, kWithdrawn, kExpired, kAbandoned };

  State state() const { return state_; }
  bool ended() const { return state_ >= kSucceeded; }
  // Once it has ended: the op, with its blobs. Null if it finished within its start, or never had one.
  Op* op() const { return op_.get(); }

  void end(State state, std::unique_ptr<Op> op);
  // Its kernels are queued on a GPU, so a stream can wait for it in place of a thread.
  void mark_launched();
  bool can_reopen() const;
  std::unique_ptr<Op> reopen();

  // Both are for the moment when it has reached `least`, or any later state. That may have come already.
  bool wait(State least, Seconds time);
  void report_to(State least, std::shared_ptr<CompletionQueue> queue, CompletionQueue::Entry entry);

 private:
  struct Listener {
    State least;
    std::shared_ptr<CompletionQueue> queue;
    CompletionQueue::Entry entry;
  };
  void advance(State state);

  std::mutex mutex_;
  std::condition_variable advanced_;
  std::atomic<State> state_ = kRunning;
  std::unique_ptr<Op> op_;
  std::vector<Listener> listeners_;
};

}  // namespace aiocoll
