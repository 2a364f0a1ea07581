// A backend's queue as Python holds it, and the launch of a GPU's call by the thread that makes it.
#pragma once

#include <unordered_map>

#include "python/handles.h"

namespace aiocoll {

struct BackendQueueHandle {
  Owned<BackendQueue> queue{std::make_shared<BackendQueue>()};
  // A weak reference to what each id stands for, until its entry has been taken.
  std::unordered_map<uint64_t, PyObject*> entries;
};

// Does the work of launcher.py for one call, which saves two wake-ups. It holds up the launcher meanwhile, and so runs
// no bytecode: a signal's handler could raise there, or wait for the GPU. It only calls what CuPy has compiled.
class CallerLaunch {
 public:
  // Make it before the call starts, so that the launcher is not woken.
  CallerLaunch(BackendQueueHandle& backend, nanobind::handle operation);
  ~CallerLaunch();
  explicit operator bool() const { return has_queue_; }

  // Launches the op if its turn comes by `deadline`, and waits that long for its end, unless its caller needs only the
  // launch. What is left to do is left to the launcher. Says whether the caller has no more to wait for.
  bool run(Group& group, uint64_t id, const Completion& completion, Seconds deadline);

 private:
  // Gives the event behind its kernels, or null if it is the launcher's after all.
  nanobind::object launch(Group& group, uint64_t id);
  void enqueue(nanobind::handle event);
  bool has_run(Group& group, nanobind::handle event, Seconds deadline);
  void leave_in_flight(uint64_t id, nanobind::handle event);

  BackendQueueHandle& backend_;
  BackendQueue& queue_;
  const nanobind::handle operation_;
  const nanobind::object launcher_;
  const bool has_queue_;
  nanobind::object pipeline_, recording_, spare_events_;
};

}  // namespace aiocoll
