#include "python/py_queue.h"

#include "python/py_work.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

constexpr int kMostTries = 3;            // of an entry that raises. What a signal's handler raised does not come again.
constexpr Seconds kIdleTurn = 30e-6;     // a loop that comes back so soon has had next to nothing else to do
constexpr Seconds kLongestRun = 250e-6;  // of entries that keep coming, and of data that keeps moving
constexpr Seconds kGlance = 3e-6;        // long enough to offer the core once

nb::object take(CompletionQueueHandle& self, Seconds time) {
  CompletionQueue& queue = *self.queue.get();
  if (time > 0 && !queue.size()) without_gil([&] { return queue.wait(time), true; });
  const nb::object entry = self.take();
  return entry.is_valid() ? entry : nb::none();
}

}  // namespace

CompletionQueueHandle::~CompletionQueueHandle() {
  if (queue.inherited()) return;
  queue->close();
  while (take().is_valid()) continue;
}

// The descriptor stays readable until a run finds nothing to do, so the loop comes back in each of its turns.
void CompletionQueueHandle::run() {
  turned_ = now();
  may_spin = true;
  const bool was_idle = turned_ - left_at_ < kIdleTurn, found_any = run_entries();
  if (queue.inherited()) return;  // a task that an entry woke has forked
  if (!polled_.empty()) {
    poll(was_idle && !found_any);
    run_entries();
  } else if (!found_any) {
    queue->hush();
  }
  left_at_ = now();
}

void CompletionQueueHandle::attend(const Owned<Group>& group) {
  const auto is_it = [&](const Owned<Group>& each) { return each.get() == group.get(); };
  if (std::none_of(polled_.rbegin(), polled_.rend(), is_it)) polled_.push_back(group);
  queue->ring();
}

// Those that come meanwhile run too, until the loop's other tasks are due a turn. Says whether there were any.
bool CompletionQueueHandle::run_entries() {
  const size_t waiting = queue->size();
  size_t count = 0;
  while (!queue.inherited() && (count < waiting || (count && now() < turned_ + kLongestRun)) && run_first()) ++count;
  return count;
}

// Calls the first entry, and says whether there was one.
bool CompletionQueueHandle::run_first() {
  nb::object entry = take();
  if (!entry.is_valid()) return false;
  const int tries = std::exchange(failures_, 0) + 1;
  try {
    is_work(entry) ? settle(entry) : void(result_of(PyObject_CallNoArgs, entry.ptr()));
  } catch (const nb::python_error& error) {
    if (!queue.inherited() && (tries < kMostTries || !error.matches(PyExc_Exception))) {
      failures_ = tries;
      queue->put_back(entry.release().ptr());
    }
    throw;
  }
  return true;
}

// Only the loop's own thread touches the list, so it needs no GIL.
void CompletionQueueHandle::poll(bool is_idle) {
  const Seconds time = now(), share = 1.0 / polled_.size();
  const auto is_over = [&](const Owned<Group>& group) {
    if (group->busy() && group->is_neglected(time)) return group->end_lease(), true;  // by a loop that has other work
    return group->poll(share * (is_idle ? group->pacing.hold : kGlance), time + kLongestRun) == Polled::kNoMore;
  };
  const auto poll_each = [&] { return std::erase_if(polled_, is_over); };
  is_idle ? without_gil(poll_each) : poll_each();
}

void bind_queue(nb::module_& module) {
  using Queue = CompletionQueueHandle;
  nb::class_<Queue>(module, "CompletionQueue")
      .def(nb::init())
      .def("fileno", [](Queue& self) { return self.queue->fd(); })
      .def("close", [](Queue& self) { self.queue->close(); })
      .def("put", [](Queue& self, nb::object entry) { self.queue->push(entry.release().ptr()); })
      .def("run", &Queue::run)
      .def("take", take);
}

}  // namespace aiocoll
