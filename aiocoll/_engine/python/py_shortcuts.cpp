// A call like one that has passed its checks is recognised, started and, if it is quick, finished here, with no Python.
//
// A `Repeatable` stands in a class in place of a method. It reads the arguments into a key. If it knows no shortcut
// for that, it runs the method, which ends by telling `Shortcuts.learn` what it made of them. native.pyi has the rest.
#include <Python.h>
#include <structmember.h>

#include <algorithm>
#include <optional>

#include "python/arguments.h"
#include "python/handles.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

constexpr size_t kShortcutsKept = 512;

// One call of a method, as vectorcall passes it: `self`, the positional arguments, then those that are named.
struct Invocation {
  PyObject* method;
  PyObject* const* values;
  size_t positional;
  PyObject* names;
  size_t size() const { return positional + (names ? PyTuple_GET_SIZE(names) : 0); }
  nb::handle self() const { return values[0]; }
};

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
struct Lesson {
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

// As `pin` and the queue want them: a tensor's storage stands for it, since its `.data` may be replaced meanwhile.
nb::list held(const Arguments& arguments, const std::vector<size_t>& chosen, bool as_storages) {
  nb::list list;
  for (size_t index : chosen) {
    const auto& [array, storage, data, size] = arguments.leaves[index];
    const bool by_storage = as_storages && storage.is_valid();
    list.append(by_storage ? nb::object(nb::make_tuple(storage, reinterpret_cast<uintptr_t>(data), size)) : array);
  }
  return list;
}

class Shortcuts {
 public:
  Shortcuts(const GroupHandle& group, Seconds op_timeout) : group_(group), op_timeout_(op_timeout) {}

  void give_values() { gives_values_ = true; }
  void give_futures(nb::object type) {
    set_result_ = type.attr("set_result");
    future_type_ = std::move(type);
  }

  nb::object call(const Invocation& call, PyObject* function) {
    Arguments arguments(call.self());
    Seconds timeout = op_timeout_;
    const bool plain = read(call, arguments, timeout);
    if (const auto found = known_.find(arguments.hash); plain && found != known_.end()) {
      const std::shared_ptr<const Shortcut> shortcut = found->second;  // Python may run, and empty the table
      if (std::ranges::equal(shortcut->key, arguments.key)) {
        if (nb::object result = repeat(call, *shortcut, arguments, timeout); result.is_valid()) return result;
        return run(call, function, {});
      }
    }
    return run(call, function, plain ? std::optional(lesson_from(call, arguments)) : std::nullopt);
  }

  void learn(nb::object program, nb::list inputs, nb::list outputs, int flags, nb::handle result, nb::handle ignored,
             nb::handle maker_of) {
    if (!lesson_ || lesson_->thread != PyThread_get_thread_ident()) return;
    auto [thread, hash, key, arguments, leaves] = *std::exchange(lesson_, {});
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

  // Its waiter leads to a loop, and the loop's tasks back to it.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    const Waiter& waiter = nb::inst_ptr<Shortcuts>(self)->waiter_;
    for (const nb::object* each : {&waiter.object, &waiter.loop, &waiter.keywords}) Py_VISIT(each->ptr());
    return 0;
  }
  static int clear(PyObject* self) {
    std::exchange(nb::inst_ptr<Shortcuts>(self)->waiter_, {});
    return 0;
  }

 private:
  struct Waiter {
    nb::object object, loop, keywords;  // the last makes a future of that loop
    QueueHandle* queue = nullptr;
    unsigned long thread = 0;
  };

  bool read(const Invocation& call, Arguments& arguments, Seconds& timeout) const {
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
      if (!error.matches(PyExc_Exception)) throw;
      return false;
    }
    return arguments.disjoint();
  }

  static Seconds read_timeout(nb::handle self, PyObject* value) {
    if (value == Py_None) return kNever;
    if (PyFloat_CheckExact(value) && PyFloat_AS_DOUBLE(value) >= 0) return PyFloat_AS_DOUBLE(value);
    if (int seconds; PyLong_CheckExact(value) && nb::try_cast(nb::handle(value), seconds) && seconds >= 0)
      return seconds;
    return nb::cast<Seconds>(self.attr(NAME(_limit))(nb::handle(value)));
  }

  static Lesson lesson_from(const Invocation& call, const Arguments& arguments) {
    Lesson lesson{PyThread_get_thread_ident(), arguments.hash, {arguments.key.begin(), arguments.key.end()}};
    for (size_t i = 1; i < call.size(); ++i) {
      if (!is_timeout(call, i)) lesson.arguments.push_back(call.values[i]);
    }
    for (const Arguments::Leaf& leaf : arguments.leaves) lesson.leaves.push_back(leaf.array.ptr());
    return lesson;
  }

  // A call that comes in between, from a signal handler or another thread, only costs this one its lesson.
  nb::object run(const Invocation& call, PyObject* function, std::optional<Lesson> lesson) {
    lesson_ = std::move(lesson);
    PyObject* result = PyObject_Vectorcall(function, call.values, call.positional, call.names);
    lesson_.reset();
    return owned(result);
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
      return call.self().attr(NAME(_repeat_offloaded))(shortcut.program, held(arguments, shortcut.inputs, false),
                                                       held(arguments, shortcut.outputs, false), timeout, result);
    }
    if (shortcut.result == Shortcut::kNewOutput) {
      result = owned(PyObject_CallNoArgs(shortcut.make_output.ptr()));
      if (!arguments.read_array(result.ptr())) return {};
    }
    auto op = std::make_unique<Op>();
    for (size_t index : shortcut.inputs) op->in.append(arguments.leaves[index].data, arguments.leaves[index].size);
    for (size_t index : shortcut.outputs) op->out.append(arguments.leaves[index].data, arguments.leaves[index].size);
    Waiter waiter = take_waiter(call.self());
    int64_t id;
    try {
      id = start_op(group_, std::move(op), shortcut.call, shortcut.flags, timeout, *waiter.queue);
    } catch (const Closed&) {
      return {};
    }
    if (id == kFinished && (gives_values_ || future_type_.is_valid())) {
      if (!gives_values_) result = finished_future(waiter, result);
      waiter_ = std::move(waiter);
      return result;
    }
    nb::object inputs = nb::none(), outputs = nb::none();
    if (id > kFinished) {
      inputs = held(arguments, shortcut.inputs, true);
      outputs = held(arguments, shortcut.outputs, true);
      waiter.queue->entries.emplace(id, nb::make_tuple(inputs, outputs).release().ptr());
    }
    if (future_type_.is_valid()) waiter_ = waiter;
    return call.self().attr(NAME(_started))(id, waiter.object, shortcut.program, inputs, outputs, shortcut.flags,
                                            result);
  }

  // A loop's waiter serves every call from that loop. Any other serves until a call has to wait with it.
  Waiter take_waiter(nb::handle self) {
    Waiter waiter = std::exchange(waiter_, {});
    const unsigned long thread = PyThread_get_thread_ident();
    if (waiter.queue && (gives_values_ || (waiter.thread == thread && is_running(waiter.loop)))) return waiter;
    waiter = {self.attr(NAME(_waiter))()};
    waiter.queue = nb::cast<QueueHandle*>(waiter.object.attr(NAME(events)));
    waiter.thread = thread;
    if (future_type_.is_valid()) {
      waiter.keywords = nb::dict();
      waiter.keywords[NAME(loop)] = waiter.loop = waiter.object.attr(NAME(loop));
    }
    return waiter;
  }

  // Cheaper than asking for the running loop, which makes a system call on Python 3.11.
  static bool is_running(nb::handle loop) {
    return owned(PyObject_CallMethodNoArgs(loop.ptr(), NAME(is_running))).ptr() == Py_True;
  }

  nb::object finished_future(const Waiter& waiter, nb::handle result) const {
    const nb::object future = owned(PyObject_Call(future_type_.ptr(), no_arguments_.ptr(), waiter.keywords.ptr()));
    PyObject* const arguments[] = {future.ptr(), result.ptr()};
    owned(PyObject_Vectorcall(set_result_.ptr(), arguments, 2, nullptr));
    return future;
  }

  GroupHandle group_;
  const Seconds op_timeout_;
  std::unordered_map<uint64_t, std::shared_ptr<const Shortcut>> known_;  // by the hash of their keys
  std::optional<Lesson> lesson_;
  Waiter waiter_;
  bool gives_values_ = false;
  nb::object future_type_, set_result_;
  const nb::tuple no_arguments_;
};

// Written against Python's own interface, because nanobind's methods cannot take over a function's signature.
struct Repeatable {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *function, *attributes;

  static PyObject* make(PyTypeObject* type, PyObject* arguments, PyObject*) {
    PyObject* function;
    if (!PyArg_ParseTuple(arguments, "O", &function)) return nullptr;
    auto* self = reinterpret_cast<Repeatable*>(type->tp_alloc(type, 0));
    if (!self) return nullptr;
    self->vectorcall = call;
    self->function = Py_NewRef(function);
    return &self->ob_base;
  }

  static PyObject* bind(PyObject* self, PyObject* object, PyObject*) {
    return object ? PyMethod_New(self, object) : Py_NewRef(self);
  }

  static PyObject* call(PyObject* self, PyObject* const* values, size_t count, PyObject* names) {
    PyObject* function = reinterpret_cast<Repeatable*>(self)->function;
    const Invocation call{self, values, static_cast<size_t>(PyVectorcall_NARGS(count)), names};
    if (!call.positional) return PyObject_Vectorcall(function, values, count, names);
    try {
      const nb::object shortcuts = owned(PyObject_GetAttr(values[0], NAME(_shortcuts)));
      return nb::cast<Shortcuts&>(shortcuts).call(call, function).release().ptr();
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::exception&) {  // so that it becomes what it would from any other function of the engine
      PyObject_CallNoArgs(
          nb::cpp_function([thrown = std::current_exception()] { std::rethrow_exception(thrown); }).ptr());
    }
    return nullptr;
  }

  static void free(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    Py_XDECREF(reinterpret_cast<Repeatable*>(self)->function);
    Py_XDECREF(reinterpret_cast<Repeatable*>(self)->attributes);
    type->tp_free(self);
    Py_DECREF(type);
  }
};

template <class Pointer>
PyType_Slot slot(int number, Pointer pointer) {
  return {number, reinterpret_cast<void*>(pointer)};
}

}  // namespace

void bind_shortcuts(nb::module_& module) {
  Arguments::import_numpy();
  static PyType_Slot collected[] = {slot(Py_tp_traverse, Shortcuts::traverse), slot(Py_tp_clear, Shortcuts::clear), {}};
  nb::class_<Shortcuts>(module, "Shortcuts", nb::type_slots(collected))
      .def(nb::init<const GroupHandle&, Seconds>())
      .def("give_values", &Shortcuts::give_values)
      .def("give_futures", &Shortcuts::give_futures)
      .def("learn", &Shortcuts::learn, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg());

  static PyMemberDef members[] = {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Repeatable, vectorcall), READONLY},
                                  {"__dictoffset__", T_PYSSIZET, offsetof(Repeatable, attributes), READONLY},
                                  {}};
  static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict}, {}};
  PyType_Slot slots[] = {slot(Py_tp_new, Repeatable::make),
                         slot(Py_tp_descr_get, Repeatable::bind),
                         slot(Py_tp_call, PyVectorcall_Call),
                         slot(Py_tp_dealloc, Repeatable::free),
                         slot(Py_tp_members, members),
                         slot(Py_tp_getset, properties),
                         {}};
  PyType_Spec spec{
      "aiocoll._engine.native.Repeatable", sizeof(Repeatable), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, slots};
  module.attr("Repeatable") = owned(PyType_FromSpec(&spec));
}

}  // namespace aiocoll
