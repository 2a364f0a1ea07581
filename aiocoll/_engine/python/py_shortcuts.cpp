// A call like one that has passed its checks is recognised, started and, if it is quick, finished here, with no Python.
// The arguments are read into a key. If there is no shortcut for that, the method runs, and ends by telling `learn`
// what it made of them. native.pyi has the rest.
#include <algorithm>
#include <optional>

#include "python/arguments.h"
#include "python/handles.h"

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
    const bool by_storage = as_storages && storage.is_valid() && size;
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
    running_loop_ = nb::module_::import_("asyncio").attr("_get_running_loop");
    future_type_ = std::move(type);
  }

  nb::object call(const Invocation& call, PyObject* function) {
    const Loan kit(spare_);
    Arguments& arguments = kit->arguments;
    Seconds timeout = op_timeout_;
    if (!read(call, arguments, timeout)) return run(call, function, {});
    if (!kit->shortcut || kit->shortcut->key != arguments.key) {
      const auto found = known_.find(arguments.hash);
      if (found == known_.end() || found->second->key != arguments.key) {
        return run(call, function, lesson_from(call, arguments));
      }
      kit->shortcut = found->second;
    }
    nb::object result = repeat(call, *kit, timeout);
    return result.is_valid() ? std::move(result) : run(call, function, {});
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
    if (const auto& kit = nb::inst_ptr<Shortcuts>(self)->spare_) {
      for (const nb::object* each : {&kit->waiter, &kit->loop, &kit->keywords}) Py_VISIT(each->ptr());
    }
    return 0;
  }
  static int clear(PyObject* self) {
    nb::inst_ptr<Shortcuts>(self)->spare_.reset();
    return 0;
  }

 private:
  // What a call needs and the next can use again. It is taken out meanwhile, since Python may make another call.
  struct Kit {
    Arguments arguments;
    std::shared_ptr<const Shortcut> shortcut;
    std::unique_ptr<Op> op;
    nb::object waiter, loop, keywords;  // the last makes a future of that loop
    QueueHandle* queue = nullptr;
    std::pair<uint64_t, uint64_t> step;  // in which the loop was last seen to run
  };
  class Loan {
   public:
    explicit Loan(std::unique_ptr<Kit>& home) : home_(home), kit_(home ? std::move(home) : std::make_unique<Kit>()) {}
    ~Loan() {
      kit_->arguments.leaves.clear();
      home_ = std::move(kit_);
    }
    Kit& operator*() const { return *kit_; }
    Kit* operator->() const { return kit_.get(); }

   private:
    std::unique_ptr<Kit>&home_, kit_;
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
    return nb::cast<Seconds>(call_method(self, NAME(_limit), nb::handle(value)));
  }

  static Lesson lesson_from(const Invocation& call, const Arguments& arguments) {
    Lesson lesson{PyThread_get_thread_ident(), arguments.hash, arguments.key};
    for (size_t i = 1; i < call.size(); ++i) {
      if (!is_timeout(call, i)) lesson.arguments.push_back(call.values[i]);
    }
    for (const Arguments::Leaf& leaf : arguments.leaves) lesson.leaves.push_back(leaf.array.ptr());
    return lesson;
  }

  // A call that comes in between, from a signal handler or another thread, only costs this one its lesson.
  nb::object run(const Invocation& call, PyObject* function, std::optional<Lesson> lesson) {
    lesson_ = std::move(lesson);
    PyObject* result = into_python(PyObject_Vectorcall, function, call.values, call.positional, call.names);
    lesson_.reset();
    return result ? nb::steal(result) : throw nb::python_error();
  }

  static nb::handle argument(const Invocation& call, int index) {
    for (size_t i = 1;; ++i) {
      if (!is_timeout(call, i) && !index--) return call.values[i];
    }
  }

  // Null if it has started nothing, and the method must say why.
  nb::object repeat(const Invocation& call, Kit& kit, Seconds timeout) {
    const Shortcut& shortcut = *kit.shortcut;
    Arguments& arguments = kit.arguments;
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
    find_waiter(call.self(), kit);
    std::unique_ptr<Op>& op = kit.op;
    op ? op->renew() : void(op = std::make_unique<Op>());
    for (size_t index : shortcut.inputs) op->in.append(arguments.leaves[index].data, arguments.leaves[index].size);
    for (size_t index : shortcut.outputs) op->out.append(arguments.leaves[index].data, arguments.leaves[index].size);
    int64_t id;
    try {
      id = start_op(group_, op, shortcut.call, shortcut.flags, timeout, *kit.queue);
    } catch (const Closed&) {
      return {};
    }
    if (id == kFinished && gives_values_) return result;
    if (id == kFinished && kit.loop.is_valid()) return finished_future(kit, result);
    nb::object inputs = nb::none(), outputs = nb::none();
    if (id > kFinished) {
      inputs = held(arguments, shortcut.inputs, true);
      outputs = held(arguments, shortcut.outputs, true);
      kit.queue->entries.emplace(id, nb::make_tuple(inputs, outputs).release().ptr());
    }
    // A loop's waiter serves every call from that loop. Any other serves until a call has had to wait with it.
    const nb::object waiter = kit.loop.is_valid() ? kit.waiter : std::exchange(kit.waiter, {});
    return call_method(call.self(), NAME(_started), nb::int_(id), waiter, shortcut.program, inputs, outputs,
                       nb::int_(shortcut.flags), result);
  }

  // A loop runs each callback in a context. So it still runs if this thread has neither entered nor left one since.
  void find_waiter(nb::handle self, Kit& kit) const {
    const PyThreadState& thread = *PyThreadState_Get();
    const std::pair step(thread.id, thread.context_ver);
    if (kit.waiter.is_valid() && (gives_values_ || kit.step == step)) return;
    if (!kit.waiter.is_valid() || !kit.loop.is_valid() ||
        !result_of(PyObject_CallNoArgs, running_loop_.ptr()).is(kit.loop)) {
      kit.waiter.reset();
      nb::object waiter = call_method(self, NAME(_waiter));
      kit.queue = nb::cast<QueueHandle*>(waiter.attr(NAME(events)));
      if (future_type_.is_valid()) {
        kit.keywords = nb::dict();
        kit.keywords[NAME(loop)] = kit.loop = waiter.attr(NAME(loop));
      }
      kit.waiter = std::move(waiter);
    }
    kit.step = step;
  }

  nb::object finished_future(const Kit& kit, nb::handle result) const {
    auto* type = reinterpret_cast<PyTypeObject*>(future_type_.ptr());
    nb::object future = result_of(type->tp_new, type, no_arguments_.ptr(), nullptr);
    if (into_python(type->tp_init, future.ptr(), no_arguments_.ptr(), kit.keywords.ptr()) < 0) throw nb::python_error();
    PyObject* const arguments[] = {future.ptr(), result.ptr()};
    result_of(PyObject_Vectorcall, set_result_.ptr(), +arguments, 2, nullptr);
    return future;
  }

  GroupHandle group_;
  const Seconds op_timeout_;
  std::unordered_map<uint64_t, std::shared_ptr<const Shortcut>> known_;  // by the hash of their keys
  std::optional<Lesson> lesson_;
  std::unique_ptr<Kit> spare_;
  bool gives_values_ = false;
  nb::object future_type_, set_result_, running_loop_;
  const nb::tuple no_arguments_;
};

}  // namespace

nb::object call_with_shortcuts(const Invocation& call, PyObject* function) {
  const nb::object found = nb::getattr(call.self(), NAME(_shortcuts), nb::none());
  if (Shortcuts* shortcuts = nullptr; nb::try_cast(found, shortcuts, false) && shortcuts)
    return shortcuts->call(call, function);
  return result_of(PyObject_Vectorcall, function, call.values, call.positional, call.names);  // as on a mock
}

void bind_shortcuts(nb::module_& module) {
  Arguments::import_numpy();
  static PyType_Slot collected[] = {{Py_tp_traverse, reinterpret_cast<void*>(Shortcuts::traverse)},
                                    {Py_tp_clear, reinterpret_cast<void*>(Shortcuts::clear)},
                                    {}};
  nb::class_<Shortcuts>(module, "Shortcuts", nb::type_slots(collected))
      .def(nb::init<const GroupHandle&, Seconds>())
      .def("give_values", &Shortcuts::give_values)
      .def("give_futures", &Shortcuts::give_futures)
      .def("learn", &Shortcuts::learn, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg());
}

}  // namespace aiocoll
