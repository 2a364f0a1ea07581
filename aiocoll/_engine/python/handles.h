// What Python holds of the engine's groups and queues. The GIL guards all of it.
#pragma once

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
  Owned& operator=(const Owned&) = default;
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

struct GroupHandle {
  Owned<Engine> engine;
  Owned<Group> group;
};

}  // namespace aiocoll
