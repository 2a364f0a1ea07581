// What Python holds of the engine's groups and queues, and the one way to start an op. The GIL guards all of it.
#pragma once

#include <unordered_map>

#include "python/binding.h"
#include "thread/engine.h"

namespace aiocoll {

inline uint64_t last_id = 0;
inline uint64_t forks = 0;

// A forked child has the parent's objects but not its threads, and their locks may be held: it must not touch them,
// even to destroy them.
template <class T>
class Owned {
 public:
  explicit Owned(std::shared_ptr<T> object) : object_(std::move(object)) {}
  Owned(const Owned&) = default;
  ~Owned() {
    if (inherited()) new std::shared_ptr<T>(std::move(object_));
  }
  bool inherited() const { return born_ != forks; }
  const std::shared_ptr<T>& get() const {
    if (inherited()) throw Closed("this group belongs to the parent process: a forked child cannot use it");
    return object_;
  }
  T* operator->() const { return get().get(); }

 private:
  std::shared_ptr<T> object_;
  uint64_t born_ = forks;
};

struct QueueHandle {
  Owned<EventQueue> queue{std::make_shared<EventQueue>()};
  // What each id stands for, arrays included. If the queue goes first these leak, for the engine may still use them.
  std::unordered_map<uint64_t, PyObject*> entries;
  Seconds turned = kNever;  // when its loop last ran other tasks; without a loop, none are due
};

struct GroupHandle {
  Owned<Engine> engine;
  Owned<Group> group;
};

// What start_op() returns, if not an op's id.
enum Started : int64_t { kFinished = 0, kFinishedLate = -1 };
enum Flags { kInPlace = 1, kSnapshot = 2, kHeld = 4 };

// `op` has its arrays. If an id comes back, the caller puts what keeps them alive among the queue's entries.
// Otherwise it still has the op.
inline int64_t start_op(GroupHandle& self, std::unique_ptr<Op>& op, const CallHandle& call, int flags, Seconds timeout,
                        QueueHandle& queue) {
  constexpr Seconds kLongestTurn = 500e-6;  // for which calls that finish at once may keep the loop from other tasks
  Group& group = *self.group.get();
  op->started = now();
  op->in_place = flags & kInPlace;
  op->snapshot = flags & kSnapshot;
  op->held = flags & kHeld;
  op->call = call.call;
  if (op->input().size() < op->call->in_bytes || op->out.size() < op->call->out_bytes) {
    throw std::invalid_argument("the arrays do not fit the call");
  }
  const uint64_t id = op->id = ++last_id;
  op->label = op->call->label;
  op->peer = op->call->peer;
  find_site(op->site);
  op->timeout = timeout;
  op->queue = queue.queue.get();
  // Awaiting a finished future does not yield, so now and then a call must end late, to let other tasks in. A
  // receive does so by an event, since cancelling can still undo that. A probe always does.
  const bool receive = op->call->kind == Call::kReceive;
  op->announced = op->call->kind == Call::kProbe || (receive && op->started - queue.turned > kLongestTurn);
  op = group.start(std::move(op));
  if (!op) return id;
  return !receive && op->ended - queue.turned > kLongestTurn ? kFinishedLate : kFinished;
}

}  // namespace aiocoll
