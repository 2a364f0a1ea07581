// A call like one that has passed its checks is recognised, started and, if it is quick, finished here, with no Python.
// The arguments are read into a key. If there is no shortcut for that, the method runs, and ends by telling `learn`
// what it made of them. native.pyi has the rest.
#include <algorithm>
#include <array>
#include <optional>

#include "python/arguments.h"
#include "python/py_completion.h"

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

class Shortcuts {
 public:
  Shortcuts(const GroupHandle& group, nb::object dispatcher, nb::object completion_type, Seconds op_timeout)
      : group_(group), dispatcher_(dispatcher), completion_type_(completion_type), op_timeout_(op_timeout) {}

  void give_values() { gives_values_ = true; }
  void give_futures(nb::object type) {
    set_result_ = type.attr("set_result");
    running_loop_ = nb::module_::import_("asyncio").attr("_get_running_loop");
    future_type_ = std::move(type);
  }

  nb::object call(const Invocation& call, PyObject* function) {
    const BorrowedScratch scratch(spare_);
    Arguments& arguments = scratch->arguments;
    Seconds timeout = op_timeout_;
    if (!read(call, arguments, timeout)) return run(call, function, {});
    if (!scratch->shortcut || scratch->shortcut->key != arguments.key) {
      const auto found = known_.find(arguments.hash);
      if (found == known_.end() || found->second->key != arguments.key) {
        return run(call, function, pending_key_of(call, arguments));
      }
      scratch->shortcut = found->second;
    }
    nb::object result = repeat(call, *scratch, timeout);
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

  // Its waiter leads to a loop, and the loop's tasks back to it.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    if (const auto& scratch = nb::inst_ptr<Shortcuts>(self)->spare_) {
      for (const nb::object* each : {&scratch->waiter, &scratch->loop, &scratch->keywords}) Py_VISIT(each->ptr());
    }
    return 0;
  }
  static int clear(PyObject* self) {
    nb::inst_ptr<Shortcuts>(self)->spare_.reset();
    return 0;
  }

 private:
  // What a call needs and the next can use again. It is taken out meanwhile, since Python may make another call.
  struct CallScratch {
    Arguments arguments;
    std::shared_ptr<const Shortcut> shortcut;
    std::unique_ptr<Op> op;
    nb::object waiter, loop, keywords;  // the last makes a future of that loop
    CompletionQueueHandle* queue = nullptr;
    std::pair<uint64_t, uint64_t> step;  // in which the loop was last seen to run
  };
  class BorrowedScratch {
   public:
    explicit BorrowedScratch(std::unique_ptr<CallScratch>& home)
        : home_(home), scratch_(home ? std::move(home) : std::make_unique<CallScratch>()) {}
    ~BorrowedScratch() {
      scratch_->arguments.leaves.clear();
      home_ = std::move(scratch_);
    }
    CallScratch& operator*() const { return *scratch_; }
    CallScratch* operator->() const { return scratch_.get(); }

   private:
    std::unique_ptr<CallScratch>&home_, scratch_;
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
      const auto matches = [&](PyObject* type) { return error.matches(type); };
      if (std::ranges::any_of(std::array{PyExc_TypeError, PyExc_ValueError, PyExc_OverflowError, PyExc_RuntimeError,
                                         PyExc_AttributeError},
                              matches))
        return false;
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
  nb::object repeat(const Invocation& call, CallScratch& scratch, Seconds timeout) {
    const Shortcut& shortcut = *scratch.shortcut;
    Arguments& arguments = scratch.arguments;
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
    if (future_type_.is_valid()) find_loop(call.self(), scratch);
    note_writes(arguments, shortcut);
    std::unique_ptr<Op>& op = scratch.op;
    op ? op->renew() : void(op = std::make_unique<Op>());
    if (!op->completion) op->completion = std::make_shared<Completion>();
    for (size_t index : shortcut.inputs) op->in.append(arguments.leaves[index].data, arguments.leaves[index].size);
    for (size_t index : shortcut.outputs) op->out.append(arguments.leaves[index].data, arguments.leaves[index].size);
    std::shared_ptr<Completion> completion = op->completion;
    uint64_t id;
    try {
      id = start_op(group_, op, shortcut.call, shortcut.flags, timeout);
    } catch (const Closed&) {
      return {};
    }
    // The receive can be undone only until its result is handed over, so a signal that came meanwhile raises first.
    std::optional<nb::python_error> interrupt;
    if (op && op->call->kind == Call::kReceive && into_python(PyErr_CheckSignals) < 0) interrupt.emplace();
    if (op && !interrupt) {
      if (gives_values_) return result;
      if (scratch.queue && !scratch.queue->turn_is_due(op->ended)) return finished_future(scratch, result);
    }
    if (op) {
      op->completion.reset();
      completion->end(Completion::kSucceeded, std::move(op));
    }
    const nb::object handle = completion_type_(dispatcher_, shortcut.program, held(arguments, shortcut.inputs, true),
                                               held(arguments, shortcut.outputs, true), shortcut.flags, result);
    nb::cast<CompletionHandle&>(handle).adopt(group_, id, std::move(completion));
    if (interrupt) throw std::move(*interrupt);
    return call_method(call.self(), NAME(_hand_over), handle);
  }

  static void note_writes(const Arguments& arguments, const Shortcut& shortcut) {
    if (shortcut.result == Shortcut::kNewOutput) return;
    for (size_t index : shortcut.outputs) {
      if (const Arguments::Leaf& leaf = arguments.leaves[index]; leaf.storage.is_valid()) increment_version(leaf.array);
    }
  }

  // A loop runs each callback in a context. So it still runs if this thread has neither entered nor left one since.
  void find_loop(nb::handle self, CallScratch& scratch) const {
    const PyThreadState& thread = *PyThreadState_Get();
    const std::pair step(thread.id, thread.context_ver);
    if (scratch.queue && scratch.step == step) return;
    if (!scratch.queue || !result_of(PyObject_CallNoArgs, running_loop_.ptr()).is(scratch.loop)) {
      scratch.queue = nullptr;
      scratch.waiter = call_method(self, NAME(_loop_waiter));
      scratch.keywords = nb::dict();
      scratch.keywords[NAME(loop)] = scratch.loop = scratch.waiter.attr(NAME(loop));
      scratch.queue = nb::cast<CompletionQueueHandle*>(scratch.waiter.attr(NAME(queue)));
    }
    scratch.step = step;
  }

  nb::object finished_future(const CallScratch& scratch, nb::handle result) const {
    auto* type = reinterpret_cast<PyTypeObject*>(future_type_.ptr());
    nb::object future = result_of(type->tp_new, type, no_arguments_.ptr(), nullptr);
    if (into_python(type->tp_init, future.ptr(), no_arguments_.ptr(), scratch.keywords.ptr()) < 0)
      throw nb::python_error();
    PyObject* const arguments[] = {future.ptr(), result.ptr()};
    result_of(PyObject_Vectorcall, set_result_.ptr(), +arguments, 2, nullptr);
    return future;
  }

  GroupHandle group_;
  const nb::object dispatcher_, completion_type_;
  const Seconds op_timeout_;
  std::unordered_map<uint64_t, std::shared_ptr<const Shortcut>> known_;  // by the hash of their keys
  std::optional<PendingKey> pending_;
  std::unique_ptr<CallScratch> spare_;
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
      .def(nb::init<const GroupHandle&, nb::object, nb::object, Seconds>())
      .def("give_values", &Shortcuts::give_values)
      .def("give_futures", &Shortcuts::give_futures)
      .def("learn", &Shortcuts::learn, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg());
}

}  // namespace aiocoll
