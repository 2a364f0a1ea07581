// A call like one that has passed its checks is recognised, started and, if it is quick, finished here, with no Python.
// The arguments are read into a key. If there is no shortcut for that, the method runs, and ends by telling `learn`
// what it made of them. native.pyi has the rest.
#include <algorithm>
#include <optional>

#include "python/arguments.h"
#include "python/starter.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

constexpr size_t kShortcutsKept = 512;

struct Shortcut {
  static constexpr int kNothing = -1, kNewOutput = -2;
  std::vector<uint64_t> key;
  nb::object program;
  CallHandle call;
  std::vector<size_t> inputs, outputs;  // among the leaves, which a new output follows
  int flags;
  int result;  // among the arguments, `timeout` left out
  nb::object make_output;
};

// A call whose method is running. Its objects are only compared by address.
struct PendingKey {
  unsigned long thread;
  uint64_t hash;
  std::vector<uint64_t> key;
  std::vector<PyObject*> arguments, leaves;
};

bool is_timeout(const Invocation& call, size_t index) {
  if (index < call.positional) return false;
  PyObject* name = PyTuple_GET_ITEM(call.names, index - call.positional);
  return name == NAME(timeout) || (!PyUnicode_CHECK_INTERNED(name) && !PyUnicode_Compare(name, NAME(timeout)));
}

// As a completion holds them: a tensor's storage stands for it, since its `.data` may be replaced meanwhile.
nb::list held(const Arguments& arguments, const std::vector<size_t>& chosen, bool as_storages) {
  nb::list list;
  for (size_t index : chosen) {
    const auto& [array, storage, data, size] = arguments.leaves[index];
    const bool by_storage = as_storages && storage.is_valid() && size;
    list.append(by_storage ? nb::object(nb::make_tuple(storage, reinterpret_cast<uintptr_t>(data), size)) : array);
  }
  return list;
}

class Shortcuts : public Starter {
 public:
  Shortcuts(const GroupHandle& group, nb::object dispatcher, nb::object completion_type, Seconds op_timeout)
      : Starter(group, dispatcher, completion_type), op_timeout_(op_timeout) {}

  nb::object call(const Invocation& call, PyObject* function) {
    const Borrowed scratch(spare_);
    Arguments& arguments = scratch->arguments;
    const auto let_go = [](Arguments* used) { used->leaves.clear(); };
    const std::unique_ptr<Arguments, decltype(let_go)> leaves_held(&arguments);
    Seconds timeout = op_timeout_;
    if (!read(call, arguments, timeout)) return run(call, function, {});
    if (!scratch->shortcut || scratch->shortcut->key != arguments.key) {
      const auto found = known_.find(arguments.hash);
      if (found == known_.end() || found->second->key != arguments.key) {
        return run(call, function, pending_key_of(call, arguments));
      }
      scratch->shortcut = found->second;
    }
    nb::object result = repeat(call, *scratch->shortcut, arguments, timeout);
    return result.is_valid() ? std::move(result) : run(call, function, {});
  }

  void learn(nb::object program, nb::list inputs, nb::list outputs, int flags, nb::handle result, nb::handle ignored,
             nb::handle maker_of) {
    if (!pending_ || pending_->thread != PyThread_get_thread_ident()) return;
    auto [thread, hash, key, arguments, leaves] = *std::exchange(pending_, {});
    Shortcut shortcut{std::move(key), program, nb::cast<CallHandle>(program[0]), {}, {}, flags, Shortcut::kNothing};
    if (std::ranges::count(arguments, result.ptr()) == 1 && !result.is_none()) {
      shortcut.result = std::ranges::find(arguments, result.ptr()) - arguments.begin();
    } else if (!result.is_none()) {
      if (outputs.size() != 1 || !result.is(outputs[0]) || shortcut.call.call->offloaded) return;
      shortcut.result = Shortcut::kNewOutput;
      shortcut.make_output = maker_of(result);
      leaves.push_back(result.ptr());
    }
    // An array that the call does not move, such as its counts, may matter for what it holds.
    std::unordered_map<PyObject*, size_t> unused;
    for (size_t index = 0; index < leaves.size(); ++index) {
      if (!unused.emplace(leaves[index], index).second) return;
    }
    for (const auto& [arrays, places] : {std::pair(inputs, &shortcut.inputs), std::pair(outputs, &shortcut.outputs)}) {
      for (nb::handle array : arrays) {
        const auto leaf = unused.extract(array.ptr());
        if (!leaf) return;
        places->push_back(leaf.mapped());
      }
    }
    unused.erase(ignored.ptr());
    if (!unused.empty()) return;
    if (known_.size() >= kShortcutsKept) std::exchange(known_, {});
    known_[hash] = std::make_shared<const Shortcut>(std::move(shortcut));
  }

 private:
  struct Scratch {
    Arguments arguments;
    std::shared_ptr<const Shortcut> shortcut;  // the last one used
  };

  bool read(const Invocation& call, Arguments& arguments, Seconds& timeout) const {
    arguments.begin(call.self());
    arguments.add(reinterpret_cast<uintptr_t>(call.method));
    arguments.add(call.positional);
    try {
      for (size_t i = 1; i < call.size(); ++i) {
        if (is_timeout(call, i)) {
          timeout = read_timeout(call.self(), call.values[i]);
        } else if ((i >= call.positional && !arguments.read(PyTuple_GET_ITEM(call.names, i - call.positional))) ||
                   !arguments.read(call.values[i])) {
          return false;
        }
      }
    } catch (nb::python_error& error) {
      // A bad argument is left for the method to explain. Anything else may be a signal handler's exception.
      for (PyObject* type :
           {PyExc_TypeError, PyExc_ValueError, PyExc_OverflowError, PyExc_RuntimeError, PyExc_AttributeError}) {
        if (error.matches(type)) return false;
      }
      throw;
    }
    return arguments.disjoint();
  }

  static Seconds read_timeout(nb::handle self, PyObject* value) {
    if (value == Py_None) return kNever;
    if (PyFloat_CheckExact(value) && PyFloat_AS_DOUBLE(value) >= 0) return PyFloat_AS_DOUBLE(value);
    if (int seconds; PyLong_CheckExact(value) && nb::try_cast(nb::handle(value), seconds) && seconds >= 0)
      return seconds;
    return nb::cast<Seconds>(call_method(self, NAME(_limit), nb::handle(value)));
  }

  static PendingKey pending_key_of(const Invocation& call, const Arguments& arguments) {
    PendingKey pending{PyThread_get_thread_ident(), arguments.hash, arguments.key};
    for (size_t i = 1; i < call.size(); ++i) {
      if (!is_timeout(call, i)) pending.arguments.push_back(call.values[i]);
    }
    for (const Arguments::Leaf& leaf : arguments.leaves) pending.leaves.push_back(leaf.array.ptr());
    return pending;
  }

  // A call that comes in between, from a signal handler or another thread, only costs this one its shortcut.
  nb::object run(const Invocation& call, PyObject* function, std::optional<PendingKey> pending) {
    pending_ = std::move(pending);
    PyObject* result = into_python(PyObject_Vectorcall, function, call.values, call.positional, call.names);
    pending_.reset();
    return result ? nb::steal(result) : throw nb::python_error();
  }

  static nb::handle argument(const Invocation& call, int index) {
    for (size_t i = 1;; ++i) {
      if (!is_timeout(call, i) && !index--) return call.values[i];
    }
  }

  // Null if it has started nothing, and the method must say why.
  nb::object repeat(const Invocation& call, const Shortcut& shortcut, Arguments& arguments, Seconds timeout) {
    nb::object result = shortcut.result >= 0 ? nb::borrow(argument(call, shortcut.result)) : nb::none();
    if (shortcut.call.call->offloaded) {
      return call_method(call.self(), NAME(_repeat_offloaded), shortcut.program,
                         held(arguments, shortcut.inputs, false), held(arguments, shortcut.outputs, false),
                         nb::float_(timeout), result);
    }
    if (shortcut.result == Shortcut::kNewOutput) {
      result = result_of(PyObject_CallNoArgs, shortcut.make_output.ptr());
      if (!arguments.read_array(result.ptr())) return {};
    }
    note_writes(arguments, shortcut);
    Attempt attempt(*this, call.self());
    Op& op = attempt.op();
    for (size_t index : shortcut.inputs) op.in.append(arguments.leaves[index].data, arguments.leaves[index].size);
    for (size_t index : shortcut.outputs) op.out.append(arguments.leaves[index].data, arguments.leaves[index].size);
    try {
      attempt.start(shortcut.call, shortcut.flags, timeout);
    } catch (const Closed&) {
      return {};
    }
    if (nb::object given = attempt.result_on_the_spot(result); given.is_valid()) return given;
    return attempt.hand_over(shortcut.program, held(arguments, shortcut.inputs, true),
                             held(arguments, shortcut.outputs, true), shortcut.flags, result);
  }

  static void note_writes(const Arguments& arguments, const Shortcut& shortcut) {
    if (shortcut.result == Shortcut::kNewOutput) return;
    for (size_t index : shortcut.outputs) {
      if (const Arguments::Leaf& leaf = arguments.leaves[index]; leaf.storage.is_valid()) increment_version(leaf.array);
    }
  }

  const Seconds op_timeout_;
  std::unordered_map<uint64_t, std::shared_ptr<const Shortcut>> known_;  // by the hash of their keys
  std::optional<PendingKey> pending_;
  std::unique_ptr<Scratch> spare_;
};

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<Shortcuts>(self)->traverse(visit, arg) : 0;
}

int clear(PyObject* self) {
  nb::inst_ptr<Shortcuts>(self)->clear();
  return 0;
}

}  // namespace

nb::object call_with_shortcuts(const Invocation& call, PyObject* function) {
  const nb::object found = nb::getattr(call.self(), NAME(_shortcuts), nb::none());
  if (Shortcuts* shortcuts = nullptr; nb::try_cast(found, shortcuts, false) && shortcuts)
    return shortcuts->call(call, function);
  return result_of(PyObject_Vectorcall, function, call.values, call.positional, call.names);  // as on a mock
}

void bind_shortcuts(nb::module_& module) {
  Arguments::import_numpy();
  static PyType_Slot collected[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {Py_tp_clear, reinterpret_cast<void*>(clear)}, {}};
  nb::class_<Shortcuts>(module, "Shortcuts", nb::type_slots(collected))
      .def(nb::init<const GroupHandle&, nb::object, nb::object, Seconds>(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg())
      .def("give_values", &Shortcuts::give_values)
      .def("give_futures", &Shortcuts::give_futures)
      .def("start", &Shortcuts::start, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("learn", &Shortcuts::learn, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg());
}

}  // namespace aiocoll
