// A completion queue as Python holds it. A loop reads one, and also polls there for the calls that it has started.
#pragma once

#include "calls/completion.h"
#include "python/handles.h"

namespace aiocoll {

// Its entries are functions, or the futures of py_work.h.
class CompletionQueueHandle {
 public:
  Owned<CompletionQueue> queue{std::make_shared<CompletionQueue>()};
  // Once a turn, a caller may keep the loop waiting for an answer that does not come.
  bool may_spin = true;

  ~CompletionQueueHandle();
  void run();
  // Has the loop poll the group in its next turns, for as long as that is worthwhile.
  void attend(const Owned<Group>& group);
  // Awaiting a finished future does not yield, so now and then a call must end late, to let other tasks in.
  Seconds next_turn(const Pacing& pacing) const { return turned_ + pacing.turn; }
  // The first entry, or null.
  nanobind::object take() { return nanobind::steal(static_cast<PyObject*>(queue->pop())); }

 private:
  bool run_entries();
  bool run_first();
  void poll(bool is_idle);

  std::vector<Owned<Group>> polled_;
  Seconds turned_ = now(), left_at_ = 0;  // when the last run began, and ended
  int failures_ = 0;                      // of the first entry
};

}  // namespace aiocoll
