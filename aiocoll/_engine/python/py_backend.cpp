#include "python/py_backend.h"

#include <nanobind/stl/vector.h>

#include "offload/device_watch.h"
#include "python/calling.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

constexpr Seconds kLook = 2e-6;  // between looks at the queue, while a caller moves its group's calls

nb::object call(nb::handle function, const auto&... arguments) {
  PyObject* const values[] = {nullptr, arguments.ptr()...};
  return result_of(PyObject_Vectorcall, function.ptr(), values + 1, sizeof...(arguments), nullptr);
}

template <class Function>
Function function_at(nb::handle address) {
  return reinterpret_cast<Function>(nb::cast<uintptr_t>(address));
}

// As recording.py says.
nb::object fill_in(nb::handle value, nb::handle addresses) {
  if (PyTuple_CheckExact(value.ptr()))
    return nb::int_(nb::cast<uintptr_t>(addresses[value[0]]) + nb::cast<uintptr_t>(value[1]));
  if (!PyList_CheckExact(value.ptr())) return nb::borrow(value);
  const nb::object filled = result_of(PyTuple_New, PyList_GET_SIZE(value.ptr()));
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(value.ptr()); ++i)
    PyTuple_SET_ITEM(filled.ptr(), i, fill_in(PyList_GET_ITEM(value.ptr(), i), addresses).release().ptr());
  return filled;
}

void play(nb::handle recording, nb::handle addresses) {
  const auto run = [&](PyObject* steps) {
    for (nb::handle step : nb::cast<nb::list>(attribute(recording, steps)))
      result_of(PyObject_Call, nb::object(step[0]).ptr(), fill_in(step[1], addresses).ptr(), nullptr);
  };
  std::optional<nb::python_error> failure;
  for (PyObject* steps : {NAME(calls), NAME(ending)}) {
    try {
      run(steps);
    } catch (nb::python_error& error) {
      if (!failure) failure.emplace(std::move(error));
    }
  }
  if (failure) throw std::move(*failure);
}

// Holds a lock of Python's, if that was free.
class TryLock {
 public:
  explicit TryLock(nb::object lock)
      : lock_(lock), held_(call_method(lock, NAME(acquire), nb::bool_(false)).is(Py_True)) {}
  ~TryLock() {
    if (held_) call_method(lock_, NAME(release));
  }
  explicit operator bool() const { return held_; }

 private:
  const nb::object lock_;
  const bool held_;
};

bool wait_for_entries(BackendQueueHandle& self, Seconds time) {
  BackendQueue& queue = *self.queue.get();
  return without_gil([&] { return queue.wait(time); });
}

nb::list watch(BackendQueueHandle& self, nb::handle query, const std::vector<std::vector<uintptr_t>>& streams,
               Seconds time, bool lends) {
  BackendQueue& queue = *self.queue.get();
  if (lends) queue.begin_lending();
  const auto progress =
      without_gil([&, query = function_at<EventQuery>(query)] { return watch_device(queue, query, streams, time); });
  if (!queue.end_lending()) without_gil([&] { return queue.await_return(), true; });
  nb::list list;
  for (const auto& [finished, error] : progress) list.append(nb::make_tuple(finished, error));
  return list;
}

nb::list take(BackendQueueHandle& self, Seconds time) {
  if (time > 0) wait_for_entries(self, time);
  nb::list list;
  for (const auto [id, ready] : self.queue->take()) {
    const auto found = self.entries.find(id);
    if (found == self.entries.end()) continue;
    const nb::object operation = nb::steal(self.entries.extract(found).mapped());
    if (ready) list.append(nb::make_tuple(operation, id));
  }
  return list;
}

// Never freed, since nothing says when a graph has gone.
nb::tuple gate_callback(uintptr_t flag, uintptr_t function, uintptr_t argument) {
  struct Gate {
    const volatile int* flag;
    void (*function)(void*);
    void* argument;
    static void pass(Gate* self) {
      if (!*self->flag) self->function(self->argument);
    }
  };
  const Gate* gate = new Gate{reinterpret_cast<int*>(flag), reinterpret_cast<void (*)(void*)>(function),
                              reinterpret_cast<void*>(argument)};
  return nb::make_tuple(reinterpret_cast<uintptr_t>(&Gate::pass), reinterpret_cast<uintptr_t>(gate));
}

}  // namespace

CallerLaunch::CallerLaunch(BackendQueueHandle& backend, nb::handle operation)
    : backend_(backend),
      queue_(*backend.queue.get()),
      operation_(operation),
      launcher_(attribute(operation, NAME(stands_in_for))),
      has_queue_(!launcher_.is_none() && queue_.borrow()) {}

CallerLaunch::~CallerLaunch() {
  if (has_queue_) queue_.give_back();
}

bool CallerLaunch::run(Group& group, uint64_t id, const Completion& completion, Seconds deadline) {
  const auto move_calls_until = [&](auto is_over) {
    return is_over() || without_gil([&] {
             while (!is_over() && now() < deadline && group.poll(kLook, deadline) != Polled::kNoMore) continue;
             return is_over();
           });
  };
  if (!move_calls_until([&] { return queue_.first_ready(); }) || queue_.first_ready() != id) return false;
  const nb::object event = launch(group, id);
  if (!event.is_valid()) return false;
  const bool needs_end = !attribute(operation_, NAME(orders_streams)).is(Py_True);
  if (nb::len(attribute(launcher_, NAME(busy))) || !has_run(group, event, needs_end ? deadline : 0))
    return leave_in_flight(id, event), !needs_end;
  nb::setattr(operation_, NAME(finish), nb::none());
  call_method(spare_events_, NAME(append), event);
  Py_DECREF(backend_.entries.extract(id).mapped());
  const bool waits = needs_end && now() < deadline;
  group.release({&id, 1}, waits);
  return !needs_end || move_calls_until([&] { return completion.ended(); });
}

nb::object CallerLaunch::launch(Group& group, uint64_t id) {
  pipeline_ = attribute(operation_, NAME(pipeline));
  recording_ = attribute(operation_, NAME(recording));
  spare_events_ = attribute(attribute(operation_, NAME(gpu)), NAME(spare_events));
  // A communicator is aborted under this lock, and only once its group has broken.
  const TryLock turn(attribute(recording_, NAME(turn)));
  if (!turn || !group.working() || !nb::len(spare_events_)) return {};
  const nb::object event = call_method(spare_events_, NAME(pop));
  try {
    enqueue(event);
  } catch (const nb::python_error& error) {
    nb::setattr(operation_, NAME(launch_error), error.value());  // for the launcher to report
    return {};
  }
  queue_.drop(id);
  nb::setattr(operation_, NAME(finish), event);
  nb::setattr(operation_, NAME(launched), Py_True);
  return event;
}

void CallerLaunch::enqueue(nb::handle event) {
  const nb::object runtime = attribute(attribute(operation_, NAME(gpu)), NAME(runtime));
  const nb::object wait = attribute(runtime, NAME(streamWaitEvent)), stream = attribute(recording_, NAME(stream));
  const nb::object latest = attribute(launcher_, NAME(latest));
  if (nb::len(latest) && !latest.is(attribute(pipeline_, NAME(events))))
    call(wait, stream, nb::object(latest[nb::len(latest) - 1]));
  for (nb::handle mark : attribute(operation_, NAME(marks))) call(wait, stream, mark);
  play(recording_, attribute(operation_, NAME(addresses)));
  call_method(runtime, NAME(eventRecord), event, stream);
}

// False for any failure too, which the launcher then finds again, and reports.
bool CallerLaunch::has_run(Group& group, nb::handle event, Seconds deadline) {
  const auto query = function_at<EventQuery>(attribute(launcher_, NAME(query)));
  const auto exchange = function_at<CaptureModeExchange>(attribute(launcher_, NAME(exchange_capture_mode)));
  if (!without_gil([&, event = nb::cast<uintptr_t>(event)] { return await_event(query, exchange, event, deadline); }))
    return false;
  const TryLock turn(attribute(recording_, NAME(turn)));
  try {
    return turn && group.working() && call(attribute(recording_, NAME(verify))).is_valid();
  } catch (const nb::python_error&) {
    return false;
  }
}

void CallerLaunch::leave_in_flight(uint64_t id, nb::handle event) {
  const nb::object busy = attribute(launcher_, NAME(busy)), events = attribute(pipeline_, NAME(events));
  const nb::object reference = nb::steal(backend_.entries.extract(id).mapped());
  if (!nb::len(events)) queue_.interrupt();  // or else it is watching an earlier one, and will come to this
  call_method(attribute(pipeline_, NAME(calls)), NAME(append), nb::make_tuple(id, reference));
  call_method(events, NAME(append), event);
  busy[pipeline_] = nb::none();
  if (attribute(launcher_, NAME(chains)).is(Py_True)) nb::setattr(launcher_, NAME(latest), events);
}

void bind_backend(nb::module_& module) {
  nb::class_<BackendQueueHandle>(module, "BackendQueue")
      .def(nb::init())
      .def("wait", wait_for_entries)
      .def("watch", watch)
      .def("take", take)
      .def("interrupt", [](BackendQueueHandle& self) { self.queue->interrupt(); });
  module.def("play", play);
  module.def("gate_callback", gate_callback);
}

}  // namespace aiocoll
