// The engine as Python sees it; native.pyi documents each call. The GIL guards everything in this file.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <ranges>
#include <sstream>

#include "python/calling.h"
#include "python/fitting.h"
#include "python/py_completion.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

struct EngineHandle {
  Owned<Engine> engine{std::make_shared<Engine>()};
};

struct ListenerHandle {
  Owned<Listener> listener;
};

ListenerHandle listen(EngineHandle& self, nb::handle socket, uint8_t pythons_byte, size_t room) {
  const auto listener = std::make_shared<Listener>(self.engine->poller, take_socket(socket), pythons_byte, room);
  self.engine->listen(listener);
  return {Owned(listener)};
}

using aiocoll::to_python;

std::string from_python(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::object to_python(const CallInfo& call) {
  return nb::make_tuple(call.seq, call.peer, to_python(call.summary), to_python(call.file), call.line, call.age,
                        to_python(call.key));
}

nb::object to_python(const std::vector<Status>& statuses) {
  nb::list list;
  for (const Status& status : statuses) {
    list.append(nb::make_tuple(status.rank, status.presence, status.silence, status.called, status.finished,
                               to_python(status.last), to_python(status.current), to_python(status.asked),
                               status.waits_for, status.other_end, status.alike));
  }
  return list;
}

nb::object to_python(const Fault* fault) {
  if (!fault) return nb::none();
  return nb::make_tuple(fault->kind, fault->origin, to_python(fault->call), fault->timeout, to_python(fault->reason),
                        to_python(fault->statuses));
}

// A channel is given as a rank of `parent`, whose channel it shares, or as a NewChannel.
GroupHandle open_group(EngineHandle& self, uint64_t key, int rank, GroupHandle* parent, nb::list channels,
                       const std::vector<TransportsHandle>& transports, nb::bytes greeting, Seconds peer_timeout,
                       Seconds heartbeat, std::tuple<Seconds, Seconds, Seconds, Seconds, Seconds> pacing,
                       Seconds latency) {
  const auto& poller = self.engine->poller;
  GroupOptions options{
      key,     rank,  {}, {}, from_python(greeting), peer_timeout, heartbeat, std::make_from_tuple<Pacing>(pacing),
      latency, poller};
  const auto inherited = parent ? parent->group->channels() : options.channels;
  for (nb::handle each : channels) {
    std::shared_ptr<Channel>& channel = options.channels.emplace_back();
    if (options.channels.size() == size_t(rank) + 1) continue;
    channel = nb::isinstance<nb::int_>(each) ? inherited.at(nb::cast<size_t>(each))
                                             : std::make_shared<Channel>(++last_id, poller, read_channel(each));
    if (!channel) throw std::runtime_error("the group is closed");
  }
  for (const TransportsHandle& each : transports) options.transports.push_back(std::move(*each.transports));
  auto group = std::make_shared<Group>(++last_id, self.engine->events, std::move(options));
  self.engine->add(group);
  return {self.engine, Owned(group)};
}

nb::list history(GroupHandle& self, bool ended_too) {
  nb::list list;
  for (const Record& record : self.group->history(ended_too)) {
    list.append(nb::make_tuple(record.seq, record.peer, to_python(record.label->summary), to_python(record.site->file),
                               record.site->line, record.started, record.ended, record.failed, to_python(record.key),
                               record.late, record.met));
  }
  return list;
}

nb::dict counters(GroupHandle& self) {
  const auto [counters, traffic] = self.group->counters();
  nb::dict dict;
  dict["calls_started"] = counters.started;
  dict["calls_completed"] = counters.completed;
  dict["calls_failed"] = counters.failed;
  dict["calls_pending"] = counters.pending;
  dict["call_seconds"] = counters.busy;
  dict["wait_seconds"] = counters.waited;
  dict["receive_seconds"] = counters.receiving;
  for (const auto& [name, bytes] : traffic | std::views::reverse) dict[("bytes_sent_" + name).c_str()] = bytes.sent;
  for (const auto& [name, bytes] : traffic | std::views::reverse)
    dict[("bytes_received_" + name).c_str()] = bytes.received;
  dict["bytes_offloaded"] = counters.offloaded_bytes;
  return dict;
}

int valid_rank(GroupHandle& self, int rank) {
  if (rank < 0 || rank >= self.group->size) throw std::invalid_argument("no such rank");
  return rank;
}

nb::object survey(GroupHandle& self, const std::vector<int>& ranks) {
  for (int rank : ranks) valid_rank(self, rank);
  return to_python(self.group->survey(ranks));
}

void post_note(GroupHandle& self, const std::vector<int>& peers, nb::bytes note) {
  for (int peer : peers) valid_rank(self, peer);
  self.group->post_note(peers, {note.c_str(), note.size()});
}

bool drain(GroupHandle& self, const std::map<int, uint64_t>& sent) {
  for (const auto& [peer, messages] : sent) valid_rank(self, peer);
  return self.group->drain(sent);
}

void inherit(GroupHandle& self, GroupHandle& predecessor, const std::vector<int>& ranks) {
  for (int rank : ranks) valid_rank(self, std::max(rank, 0));
  self.group->inherit(*predecessor.group.get(), ranks);
}

void expel(GroupHandle& self, const std::vector<std::tuple<int, Presence, int>>& verdicts) {
  std::vector<Sighting> gone;
  for (const auto& [rank, presence, other_end] : verdicts)
    gone.push_back({valid_rank(self, rank), presence, other_end});
  self.group->expel(std::move(gone));
}

// `listed` is the members as they are written in the call. Python's name for Buffer::kLaunchTime is LAUNCH_TIME.
template <class Enum>
void bind_enum(nb::module_& module, const char* name, std::initializer_list<Enum> members, std::string listed) {
  nb::enum_<Enum> bound(module, name, nb::is_arithmetic());
  std::istringstream words(listed);
  for (Enum member : members) {
    std::string word, spelled;
    std::getline(words, word, ',');
    for (char c : word.substr(word.find_last_of(": ") + 2)) (spelled += std::isupper(c) ? "_" : "") += std::toupper(c);
    bound.value(spelled.c_str() + 1, member);
  }
}
#define BIND_ENUM(name, ...) bind_enum(module, name, {__VA_ARGS__}, #__VA_ARGS__)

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
  bind_backend(module);
  bind_blob(module);
  bind_call(module);
  bind_changes(module);
  bind_completion(module);
  bind_guarded(module);
  bind_heap(module);
  bind_links(module);
  bind_objects(module);
  bind_orders(module);
  bind_queue(module);
  bind_shortcuts(module);
  bind_work(module);
  module.attr("MOST_COPIED") = kMostCopied;
  module.attr("QUIET_SHARE") = kQuietShare;
  BIND_ENUM("CallKind", Call::kCollective, Call::kSend, Call::kReceive, Call::kProbe);
  BIND_ENUM("Cargo", Call::kArrays, Call::kObject, Call::kState);
  BIND_ENUM("TaskKind", Task::kSend, Task::kReceive, Task::kReduce, Task::kCopy);
  BIND_ENUM("Buffer", Buffer::kIn, Buffer::kOut, Buffer::kScratch, Buffer::kWindow, Buffer::kBlob, Buffer::kLaunchTime,
            Buffer::kCounts);
  BIND_ENUM("Sizing", Sizing::kFixed, Sizing::kWhole, Sizing::kGather, Sizing::kScatter, Sizing::kReduceScatter,
            Sizing::kAllToAll, Sizing::kObjects);
  BIND_ENUM("Contact", Contact::kHeard, Contact::kQuiet, Contact::kSilent, Contact::kRefused, Contact::kDead);
  BIND_ENUM("Presence", Presence::kPresent, Presence::kUnanswered, Presence::kLeft, Presence::kDead, Presence::kSilent,
            Presence::kRefused, Presence::kUnlinked, Presence::kExcluded);
  BIND_ENUM("Cause", Fault::kTimeout, Fault::kCancel, Fault::kMismatch, Fault::kLost, Fault::kLink, Fault::kAbort);
  BIND_ENUM("StartFlag", kInPlace, kSnapshot, kHeld, kComputed, kDetaches, kAtOnce);
  BIND_ENUM("CallState", Completion::kRunning, Completion::kLaunched, Completion::kSucceeded, Completion::kFailed,
            Completion::kWithdrawn, Completion::kExpired, Completion::kAbandoned);

  nb::class_<ListenerHandle>(module, "Listener")
      .def("fileno", [](ListenerHandle& self) { return self.listener->bell(); })
      .def("take", [](ListenerHandle& self) { return self.listener->take().release(); })
      .def("close", [](ListenerHandle& self) { self.listener->close(); });

  nb::class_<EngineHandle>(module, "Engine")
      .def(nb::init())
      .def("fileno", [](EngineHandle& self) { return self.engine->events->fd(); })
      .def("take_events", [](EngineHandle& self) { return take_group_events(*self.engine->events); })
      .def("listen", aiocoll::listen)
      .def("open_group", open_group, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg())
      .def("stop", [](EngineHandle& self) { self.engine->stop(); });

  nb::class_<GroupHandle>(module, "Group")
      .def_prop_ro("id", [](GroupHandle& self) { return self.group->id; })
      .def("reject", [](GroupHandle& self, uint64_t id) { self.group->reject(id); })
      .def("release", [](GroupHandle& self, const std::vector<uint64_t>& ids) { self.group->release(ids, false); })
      .def("release_all", [](GroupHandle& self) { self.group->release_all(); })
      .def("seal", [](GroupHandle& self, bool sealed) { return self.group->seal(sealed); })
      .def("drain", drain)
      .def("unreceived", [](GroupHandle& self, int peer) { return self.group->unreceived(peer); })
      .def("inherit", inherit)
      .def("abort", [](GroupHandle& self, nb::bytes reason) { self.group->abort(from_python(reason)); })
      .def("post_note", post_note)
      .def("expel", expel)
      .def("awaited", [](GroupHandle& self) { return self.group->awaited(); })
      .def("close", [](GroupHandle& self, Seconds timeout, Seconds linger) { self.group->close(timeout, linger); })
      .def("flag_faults_at",
           [](GroupHandle& self, uintptr_t at) { self.group->flag_faults_at(reinterpret_cast<int*>(at)); })
      .def("working", [](GroupHandle& self) { return self.group->working(); })
      .def("fault", [](GroupHandle& self) { return to_python(self.group->fault().get()); })
      .def("survey", survey)
      .def("history", history, nb::arg("ended_too") = true)
      .def("counters", counters);
}
