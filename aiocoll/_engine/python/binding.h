// What the files of the binding share. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "calls/op.h"
#include "control/channel.h"
#include "group/events.h"
#include "links/link.h"

namespace aiocoll {

struct CallHandle {
  std::shared_ptr<const Call> call;
};

// Python hands each to one group.
struct TransportsHandle {
  std::shared_ptr<Transports> transports;
};

struct TlsKeyHandle {
  std::shared_ptr<const TlsKey> key;
};

// One call of a method, as vectorcall passes it: `self`, the positional arguments, then those that are named.
struct Invocation {
  PyObject* method;
  PyObject* const* values;
  size_t positional;
  PyObject* names;
  size_t tag_at, obj_at;  // the places of the parameters `tag` and `obj`, or 0
  size_t size() const { return positional + (names ? PyTuple_GET_SIZE(names) : 0); }
  nanobind::handle self() const { return values[0]; }
};

void bind_backend(nanobind::module_& module);
void bind_blob(nanobind::module_& module);
void bind_call(nanobind::module_& module);
void bind_changes(nanobind::module_& module);
void bind_completion(nanobind::module_& module);
void bind_guarded(nanobind::module_& module);
void bind_heap(nanobind::module_& module);
void bind_links(nanobind::module_& module);
void bind_objects(nanobind::module_& module);
void bind_orders(nanobind::module_& module);
void bind_queue(nanobind::module_& module);
void bind_shortcuts(nanobind::module_& module);
void bind_work(nanobind::module_& module);

inline nanobind::bytes to_python(const std::string& bytes) { return nanobind::bytes(bytes.data(), bytes.size()); }

// By a shortcut of its `self`, or else by `function`.
nanobind::object call_with_shortcuts(const Invocation& call, PyObject* function);

// Each as a pair of its group's id and an object of events.py.
nanobind::list take_group_events(GroupEventQueue& queue);

nanobind::object adopt_blob(Bytes bytes);
Bytes copy_blob(nanobind::handle blob);

// Leaves Python's socket closed, and takes its TLS along.
Socket take_socket(nanobind::handle socket);
// Null for None.
Channel::Setup read_channel(nanobind::handle new_channel);

// Appends an array, a list of arrays, or for None nothing. False if one must be written and cannot be.
bool append_arrays(Memory& memory, nanobind::handle arrays, bool writable);

// Sets it to the innermost frame of the user's own code.
void find_site(std::shared_ptr<Site>& site);

}  // namespace aiocoll
