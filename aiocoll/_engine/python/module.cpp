// The engine as Python sees it; _engine.pyi documents each call. The GIL guards everything in this file.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <unordered_map>

#include "core/device_watch.h"
#include "core/engine.h"
#include "python/py_call.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

// How long calls that finish at once may keep the loop from other tasks.
constexpr Seconds kLongestTurn = 500e-6;

uint64_t last_id = 0;
uint64_t forks = 0;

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
    if (inherited()) throw std::runtime_error("this group belongs to the parent process: a forked child cannot use it");
    return object_;
  }
  T* operator->() const { return get().get(); }

 private:
  std::shared_ptr<T> object_;
  uint64_t born_ = forks;
};

struct PortHandle {
  Owned<Port> port{std::make_shared<Port>()};
  // What each id stands for, arrays included. If the port goes first these leak, for the engine may still use them.
  std::unordered_map<uint64_t, PyObject*> entries;
  Seconds turned = now();
};

struct EngineHandle {
  Owned<Engine> engine{std::make_shared<Engine>()};
};

struct GroupHandle {
  Owned<Engine> engine;
  Owned<Group> group;
};

nb::bytes to_python(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::object to_python(const CallNote& call) {
  return nb::make_tuple(call.seq, call.peer, to_python(call.facts), to_python(call.file), call.line, call.age);
}

nb::object to_python(const std::vector<Status>& statuses) {
  nb::list list;
  for (const Status& status : statuses) {
    list.append(nb::make_tuple(status.rank, static_cast<int>(status.presence), status.silence, status.called,
                               status.finished, to_python(status.last), to_python(status.current),
                               to_python(status.asked), status.waits_for));
  }
  return list;
}

nb::object to_python(const Fault* fault) {
  if (!fault) return nb::none();
  return nb::make_tuple(static_cast<int>(fault->kind), fault->origin, to_python(fault->call), fault->timeout,
                        to_python(fault->reason), to_python(fault->statuses));
}

bool wait_for_events(PortHandle& self, Seconds time) {
  Port& port = *self.port.get();
  // Not the scoped release: a thread that the exiting interpreter ends here must not unwind through a destructor.
  PyThreadState* state = PyEval_SaveThread();
  const bool arrived = port.wait(time);
  PyEval_RestoreThread(state);
  return arrived;
}

nb::list watch(PortHandle& self, uintptr_t query, const std::vector<std::vector<uintptr_t>>& streams, Seconds time) {
  Port& port = *self.port.get();
  PyThreadState* state = PyEval_SaveThread();
  const std::vector<StreamProgress> progress = watch_device(port, reinterpret_cast<EventQuery>(query), streams, time);
  PyEval_RestoreThread(state);
  nb::list list;
  for (const auto& [finished, error] : progress) list.append(nb::make_tuple(finished, error));
  return list;
}

// The event's kind and detail. If its blobs are too large to copy, that fails their call and no other.
std::pair<Event::Kind, nb::object> outcome_of(const Event& event) {
  if (event.blobs.empty()) return {event.kind, nb::int_(event.detail)};
  nb::dict blobs;
  for (const auto& [index, blob] : event.blobs) {
    const nb::object copy = nb::steal(PyBytes_FromStringAndSize(blob.data(), blob.size()));
    if (!copy.is_valid()) return {Event::kFailed, nb::borrow(nb::python_error().value())};
    blobs[nb::int_(index)] = copy;
  }
  return {event.kind, blobs};
}

nb::list take(PortHandle& self, Seconds time) {
  if (time > 0) wait_for_events(self, time);
  self.turned = now();
  nb::list list;
  for (const Event& event : self.port->take()) {
    const auto found = self.entries.find(event.id);
    if (found == self.entries.end()) continue;
    const nb::object entry =
        event.kind <= Event::kReady ? nb::steal(self.entries.extract(found).mapped()) : nb::borrow(found->second);
    const auto [kind, detail] = outcome_of(event);
    list.append(nb::make_tuple(entry, event.id, static_cast<int>(kind), event.peer, detail));
  }
  return list;
}

// Python's names for what start() returns, if not an op's id.
enum Started : int64_t { kFinished = 0, kFinishedLate = -1, kNotPlain = -2 };
enum Flags { kInPlace = 1, kSnapshot = 2, kOnlyIfPlain = 4 };

int64_t start(GroupHandle& self, const CallHandle& call, nb::handle in, nb::handle out, int flags, Seconds timeout,
              PortHandle& port, nb::handle entry) {
  Group& group = *self.group.get();
  auto op = std::make_unique<Op>();
  op->started = now();
  // For a held call `in` is the job, which says where it is to go and what the engine swaps first.
  PortHandle* backend = call.call->held ? nb::cast<PortHandle*>(in.attr("port")) : nullptr;
  nb::object job = backend ? nb::weakref(in) : nb::object();
  append_arrays(op->in, backend ? in.attr("source") : nb::borrow(in), false);
  const bool writable = append_arrays(op->out, backend ? in.attr("target") : nb::borrow(out), true);
  if (flags & kOnlyIfPlain && !(writable && op->out.plain(op->in))) return kNotPlain;
  op->in_place = flags & kInPlace;
  op->snapshot = flags & kSnapshot;
  op->call = call.call;
  if (!writable || op->input().size() < op->call->in_bytes || op->out.size() < op->call->out_bytes) {
    throw std::invalid_argument("the arrays do not fit the call");
  }
  const uint64_t id = op->id = ++last_id;
  op->label = op->call->label;
  op->peer = op->call->peer;
  op->site = call_site();
  op->timeout = timeout;
  op->port = port.port.get();
  if (backend) op->backend = backend->port.get();
  // A receive that is to finish late does so through the port, where cancelling can still undo it.
  const bool receive = op->call->kind == Call::kReceive;
  op->announced = receive && op->started - port.turned > kLongestTurn;
  if (group.start(std::move(op))) return !receive && now() - port.turned > kLongestTurn ? kFinishedLate : kFinished;
  port.entries.emplace(id, entry.inc_ref().ptr());
  if (backend) backend->entries.emplace(id, job.release().ptr());
  return id;
}

using ConnectionTuple = std::tuple<int, int, int, int, int, size_t>;

GroupHandle open_group(EngineHandle& self, PortHandle& port, nb::handle entry, int rank, int file, size_t slot,
                       size_t slots, const std::vector<ConnectionTuple>& tuples, Seconds peer_timeout,
                       Seconds heartbeat, Seconds spin) {
  std::vector<Connection> peers;
  for (auto [peer, control, collectives, mail, peer_file, peer_slot] : tuples) {
    peers.push_back({peer, Fd(control), {Fd(collectives), Fd(mail)}, Fd(peer_file), peer_slot});
  }
  GroupOptions options{rank, static_cast<int>(peers.size()) + 1, Fd(file), slot, slots, peer_timeout, heartbeat, spin};
  auto group =
      std::make_shared<Group>(*self.engine.get(), ++last_id, port.port.get(), std::move(options), std::move(peers));
  port.entries.emplace(group->id, entry.inc_ref().ptr());
  self.engine->add(group);
  return {self.engine, Owned(group)};
}

nb::list history(GroupHandle& self) {
  nb::list list;
  for (const Record& record : self.group->history()) {
    list.append(nb::make_tuple(record.seq, record.peer, to_python(record.label->facts),
                               to_python(record.site.file ? *record.site.file : ""), record.site.line, record.started,
                               record.ended, record.failed));
  }
  return list;
}

nb::dict counters(GroupHandle& self) {
  const Counters counters = self.group->counters();
  nb::dict dict;
  dict["calls_started"] = counters.started;
  dict["calls_completed"] = counters.completed;
  dict["calls_failed"] = counters.failed;
  dict["calls_pending"] = counters.pending;
  dict["call_seconds"] = counters.busy;
  dict["bytes_sent_tcp"] = counters.sent_tcp;
  dict["bytes_sent_shm"] = counters.sent_shm;
  dict["bytes_received_tcp"] = counters.received_tcp;
  dict["bytes_received_shm"] = counters.received_shm;
  return dict;
}

int valid_peer(GroupHandle& self, int peer) {
  if (peer < 0 || peer >= self.group->size || peer == self.group->rank) throw std::invalid_argument("no such peer");
  return peer;
}

}  // namespace
}  // namespace aiocoll

NB_MODULE(native, module) {
  using namespace aiocoll;
  nb::set_leak_warnings(false);  // a program may exit with groups open
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
  bind_call(module);
  module.def("shared_file_size", SharedFile::size_for);
  module.def("create_shared_file", SharedFile::create);

  nb::class_<PortHandle>(module, "Port")
      .def(nb::init())
      .def("fileno", [](PortHandle& self) { return self.port->fd(); })
      .def("wait", wait_for_events)
      .def("watch", watch)
      .def("take", take)
      .def("close", [](PortHandle& self) { self.port->close(); })
      .def("interrupt", [](PortHandle& self) { self.port->push(Event::blank()); })
      .def("mark_turn", [](PortHandle& self) { self.turned = now(); });

  nb::class_<LaunchOrder>(module, "LaunchOrder")
      .def(nb::init())
      .def("propose", &LaunchOrder::propose)
      .def("decide", &LaunchOrder::decide)
      .def("withdraw", &LaunchOrder::withdraw);

  nb::class_<EngineHandle>(module, "Engine")
      .def(nb::init())
      .def("open_group", open_group)
      .def("stop", [](EngineHandle& self) { self.engine->stop(); });

  nb::class_<GroupHandle>(module, "Group")
      .def("start", start, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("cancel", [](GroupHandle& self, uint64_t id, PortHandle& port) { self.group->cancel(id, port.port.get()); })
      .def("reject", [](GroupHandle& self, uint64_t id) { self.group->reject(id); })
      .def("release", [](GroupHandle& self, const std::vector<uint64_t>& ids) { self.group->release(ids); })
      .def("release_all", [](GroupHandle& self) { self.group->release_all(); })
      .def("rematch", [](GroupHandle& self, const CallHandle& receive) { self.group->rematch(*receive.call); })
      .def("abort", [](GroupHandle& self, nb::bytes reason) { self.group->abort({reason.c_str(), reason.size()}); })
      .def("post_note",
           [](GroupHandle& self, int peer, nb::bytes note) {
             self.group->post_note(valid_peer(self, peer), {note.c_str(), note.size()});
           })
      .def("exclude", [](GroupHandle& self, int peer) { self.group->exclude(valid_peer(self, peer)); })
      .def("close", [](GroupHandle& self, Seconds patience) { self.group->close(patience); })
      .def("flag_faults_at",
           [](GroupHandle& self, uintptr_t at) { self.group->flag_faults_at(reinterpret_cast<int*>(at)); })
      .def("working", [](GroupHandle& self) { return self.group->is_working(); })
      .def("fault", [](GroupHandle& self) { return to_python(self.group->fault().get()); })
      .def("survey", [](GroupHandle& self) { return to_python(self.group->survey()); })
      .def("history", history)
      .def("counters", counters);
}
