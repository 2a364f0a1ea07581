// Reads Python's side of a call into the engine's: its program, its arrays and where it was made.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cfenv>
#include <unordered_map>

#include "python/binding.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

// The tuples that program.py builds.
using FormulaTuple = std::pair<int64_t, std::vector<std::tuple<int64_t, size_t, size_t, size_t, size_t>>>;
using SpanTuple = std::tuple<Buffer, size_t, size_t, bool, bool>;
using TaskTuple = std::tuple<Task::Kind, size_t, int, SpanTuple, std::vector<int>,
                             std::vector<std::tuple<int, SpanTuple>>, size_t, Task::Merges, bool>;
using StageTuple = std::tuple<std::vector<TaskTuple>, std::vector<TaskTuple>, size_t, size_t, size_t, size_t,
                              std::string, std::string, std::string, bool>;

struct PlanHandle {
  std::shared_ptr<const Plan> plan;
};

std::vector<Task> read_tasks(const std::vector<TaskTuple>& tuples) {
  std::vector<Task> tasks;
  for (const auto& [kind, delay, needs, span, peers, inputs, divisor, merges, steady] : tuples) {
    Task& task = tasks.emplace_back(
        Task{kind, delay, needs, std::make_from_tuple<Span>(span), peers, {}, divisor, merges, steady});
    for (const auto& [peer, source] : inputs) task.inputs.push_back({peer, std::make_from_tuple<Span>(source)});
  }
  return tasks;
}

Stage read_stage(const StageTuple& tuple) {
  const auto& [outgoing, incoming, segment, scratch, windows, depth, dtype, op, codec, writes_back] = tuple;
  if (!segment || segment > kMaxSegment) throw std::length_error("a segment's size is out of range");
  Stage stage{read_tasks(outgoing),
              read_tasks(incoming),
              segment,
              scratch,
              windows,
              depth,
              find_kernel(codec.empty() ? dtype.c_str() : "float32", op.c_str()),
              find_codec(codec.c_str()),
              find_codec(dtype.c_str()),
              writes_back};
  if (!codec.empty() && !(stage.codec && stage.array_codec))
    throw std::invalid_argument("no such codec for this dtype");
  return stage;
}

void make_plan(PlanHandle* self, const std::vector<FormulaTuple>& formulas, const std::vector<StageTuple>& stages,
               size_t size_class, size_t smallest_class, size_t finds_counts) {
  const auto plan = std::make_shared<Plan>();
  for (const auto& [constant, terms] : formulas) {
    Formula& formula = plan->formulas.emplace_back(Formula{constant});
    for (const auto& term : terms) formula.terms.push_back(std::make_from_tuple<Term>(term));
  }
  for (const StageTuple& stage : stages) plan->add_stage(read_stage(stage));
  plan->size_class = size_class;
  plan->smallest_class = smallest_class;
  plan->finds_counts = finds_counts;
  new (self) PlanHandle{plan};
}

using Numbers = std::vector<int64_t>;
using DimensionsTuple =
    std::tuple<Numbers, Numbers, Numbers, Numbers, uint64_t, uint64_t, uint64_t, std::vector<size_t>, size_t>;

void make_call(CallHandle* self, Call::Kind kind, uint64_t signature, nb::bytes outline, const PlanHandle& plan,
               int peer, Call::Cargo cargo, std::optional<uint64_t> offloaded, std::optional<uint64_t> stream,
               DimensionsTuple dimensions) {
  const auto label = std::make_shared<const Label>(Label{signature, {outline.c_str(), outline.size()}});
  const Call call{kind,
                  label,
                  plan.plan,
                  peer,
                  cargo,
                  offloaded.has_value(),
                  offloaded.value_or(0),
                  stream.has_value(),
                  stream.value_or(0)};
  new (self) CallHandle{call.with(std::make_from_tuple<Dimensions>(std::move(dimensions)))};
}

// An array, or one whose elements have gaps in a tuple with the offset and size of each part between them. Or a
// tuple of an owner, an address and a size.
bool append_array(Memory& memory, PyObject* array, bool writable) {
  if (PyTuple_Check(array) && PyTuple_GET_SIZE(array) == 3) {
    const auto [owner, address, size] = nb::cast<std::tuple<nb::handle, uintptr_t, size_t>>(nb::handle(array));
    memory.append(reinterpret_cast<char*>(address), size);
    return !writable;
  }
  std::vector<Field> fields;
  const bool gapped = PyTuple_Check(array);
  if (gapped) {
    const auto [whole, parts] =
        nb::cast<std::tuple<nb::handle, std::vector<std::tuple<size_t, size_t>>>>(nb::handle(array));
    for (const auto& [offset, size] : parts) fields.push_back({offset, size});
    array = whole.ptr();
  }
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) < 0) throw nb::python_error();
  char* data = static_cast<char*>(view.buf);
  if (!gapped && PyBuffer_IsContiguous(&view, 'C')) {
    memory.append(data, view.len);
  } else {
    std::vector<Axis> axes;
    for (int i = 0; i < view.ndim; ++i) axes.push_back({static_cast<size_t>(view.shape[i]), view.strides[i]});
    gapped ? memory.append(data, std::move(fields), std::move(axes))
           : memory.append(data, view.itemsize, std::move(axes));
  }
  const bool allowed = !(writable && view.readonly);
  PyBuffer_Release(&view);
  return allowed;
}

// Where frames are, by code object and instruction, since finding a line takes longer than a small call does. A
// library's frame has no site, and an event loop's one with no file. Never freed: by the time static objects are
// destroyed, Python has gone.
struct Sources {
  static constexpr size_t kMostKept = 4096, kLongestName = 200;
  struct Entry {
    nb::object code;  // keeps the key's address taken
    std::shared_ptr<Site> site;
  };
  using Key = std::pair<PyObject*, int>;
  struct Hash {
    size_t operator()(const Key& key) const { return reinterpret_cast<size_t>(key.first) + key.second; }
  };
  std::vector<std::string> libraries, loops;
  std::unordered_map<Key, Entry, Hash> sites;
  const std::shared_ptr<Site> unknown = std::make_shared<Site>();

  const std::shared_ptr<Site>& site_of(PyFrameObject* frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    const Key key(code.ptr(), PyFrame_GetLasti(frame));
    if (const auto found = sites.find(key); found != sites.end()) return found->second.site;
    const nb::bytes encoded = nb::cast<nb::bytes>(code.attr("co_filename").attr("encode")("utf-8", "replace"));
    const std::string_view name(encoded.c_str(), encoded.size());
    std::shared_ptr<Site> site;
    const auto holds = [&](auto& prefix) { return name.starts_with(prefix); };
    if (std::ranges::any_of(loops, holds)) {
      site = unknown;
    } else if (std::ranges::none_of(libraries, holds)) {
      site = std::make_shared<Site>();
      site->file = name.substr(name.size() - std::min(name.size(), kLongestName));
      site->line = PyFrame_GetLineNumber(frame);
    }
    if (sites.size() >= kMostKept) std::exchange(sites, {});
    return sites.emplace(key, Entry{code, site}).first->second.site;
  }
}& sources = *new Sources;

}  // namespace

bool append_arrays(Memory& memory, nb::handle arrays, bool writable) {
  if (arrays.is_none()) return true;
  if (!PyList_Check(arrays.ptr())) return append_array(memory, arrays.ptr(), writable);
  for (nb::handle array : nb::borrow<nb::list>(arrays)) {
    if (!append_array(memory, array.ptr(), writable)) return false;
  }
  return true;
}

void find_site(std::shared_ptr<Site>& site) {
  nb::object held = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr())) {
    if (site = sources.site_of(frame); site) return;
    held = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  site = sources.unknown;
}

void bind_call(nb::module_& module) {
  nb::class_<PlanHandle>(module, "Plan").def("__init__", make_plan);
  nb::class_<CallHandle>(module, "Call")
      .def("__init__", make_call, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg())
      .def_prop_ro("signature", [](const CallHandle& self) { return self.call->label->signature; });

  module.def("size_class", size_class);
  module.def("is_plain", [](nb::list arrays) {
    Memory memory;
    return append_arrays(memory, arrays, true) && memory.plain({});
  });
  module.def("reset_float_mode", [] { std::fesetenv(FE_DFL_ENV); });
  module.def("can_reduce", [](const char* dtype, const char* op) { return find_kernel(dtype, op) != nullptr; });
  module.def("reduce_portably", [](const char* dtype, const char* op, nb::list inputs, nb::handle out, size_t divisor) {
    const Kernel kernel = find_portable_kernel(dtype, op);
    Memory from, to;
    append_arrays(from, inputs, false);
    if (!kernel || !append_arrays(to, out, true) || !to.size() || inputs.size() < 2 || !to.plain(from) ||
        from.size() != to.size() * inputs.size()) {
      throw std::invalid_argument("cannot reduce these");
    }
    std::vector<const char*> pointers;
    for (size_t at = 0; at < from.size(); at += to.size()) pointers.push_back(from.direct(at, to.size()));
    kernel(to.direct(0, to.size()), nullptr, pointers.data(), pointers.size(), to.size(), divisor);
  });
  module.attr("INT8_BLOCK") = kInt8Block;
  module.def("round_trip", [](const char* name, nb::handle floats, bool portably) {
    const Codec* codec = portably ? find_portable_codec(name) : find_codec(name);
    Memory memory;
    if (!codec || !codec->encode || !append_arrays(memory, floats, true) || !memory.size() || !memory.plain({})) {
      throw std::invalid_argument("cannot encode these");
    }
    const size_t count = memory.size() / sizeof(float);
    const Bytes encoded(codec->size(count));
    const Seconds started = now();
    codec->encode(encoded.data(), memory.direct(0, memory.size()), count);
    const Seconds half_way = now();
    codec->decode(memory.direct(0, memory.size()), encoded.data(), count);
    const Seconds ended = now();
    return nb::make_tuple(nb::bytes(encoded.data(), encoded.size()), half_way - started, ended - half_way);
  });
  module.def("stop_at_frames_under", [](std::string prefix) {
    sources.loops.push_back(std::move(prefix));
    std::exchange(sources.sites, {});
  });
  module.def("skip_frames_under", [](std::string prefix) {
    sources.libraries.push_back(std::move(prefix));
    std::exchange(sources.sites, {});
  });
}

}  // namespace aiocoll
