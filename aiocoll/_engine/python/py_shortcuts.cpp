// A call like one that has passed its checks is recognised, started and, if it is quick, finished here, with no Python.
// The arguments are read into a key. If there is no shortcut for that, or no plan for their class of sizes, the method
// runs, and ends by telling `learn` what it made of them. native.pyi has the rest.
#include <algorithm>
#include <optional>

#include "python/fitting.h"
#include "python/py_objects.h"
#include "python/starter.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

constexpr size_t kVariantsKept = 512;

// A shortcut's call, for certain numbers.
struct Variant {
  Words numbers;
  std::shared_ptr<const Call> call;
  nb::object program;              // if Python made it
  std::vector<int64_t> out_shape;  // otherwise, for a new output
};

struct Shortcut {
  static constexpr int kNothing = -1, kNewOutput = -2, kObjects = -3;
  Words key;
  std::vector<size_t> inputs, outputs;  // among the leaves, which a new output follows
  int flags;
  int result;  // among the arguments, `timeout` left out
  Sizing sizing;
  bool reduces;
  nb::object senders, unpack;  // if its result is objects
  // Those that Python made: by the hash of their numbers if the sizing is fixed, or else by their plan's class.
  std::unordered_map<uint64_t, std::shared_ptr<Variant>> variants;
  std::array<std::shared_ptr<Variant>, 4> recent;  // a ring
  size_t next = 0;
};

// A call whose method is running. Its objects are only compared by address.
struct PendingKey {
  unsigned long thread;
  Words key, numbers;
  std::vector<PyObject*> arguments, leaves;
};

bool is_named(const Invocation& call, size_t index, PyObject* wanted) {
  if (index < call.positional) return false;
  PyObject* name = PyTuple_GET_ITEM(call.names, index - call.positional);
  return name == wanted || (!PyUnicode_CHECK_INTERNED(name) && !PyUnicode_Compare(name, wanted));
}

bool is_timeout(const Invocation& call, size_t index) { return is_named(call, index, NAME(timeout)); }

bool read_argument(const Invocation& call, size_t index, Arguments& arguments) {
  PyObject* value = call.values[index];
  if (index >= call.positional && !arguments.read(PyTuple_GET_ITEM(call.names, index - call.positional))) return false;
  const auto is = [&](size_t place, PyObject* name) {
    return index < call.positional ? index == place : is_named(call, index, name);
  };
  if (is(call.tag_at, NAME(tag))) return arguments.read_tag(value);
  if (is(call.obj_at, NAME(obj))) return arguments.read_object(value);
  if (index < call.positional) return arguments.read(value);
  if (is_named(call, index, NAME(key))) return arguments.read_call_key(value);
  if (is_named(call, index, NAME(counts))) return arguments.read_counts(Arguments::kCounts, value);
  if (is_named(call, index, NAME(send_counts))) return arguments.read_counts(Arguments::kSendCounts, value);
  if (is_named(call, index, NAME(recv_counts))) return arguments.read_counts(Arguments::kRecvCounts, value);
  return arguments.read(value);
}

// As a completion holds them: a tensor's storage stands for it, since its `.data` may be replaced meanwhile.
nb::list held(const Arguments& arguments, const std::vector<size_t>& chosen, bool as_storages) {
  nb::list list;
  for (size_t index : chosen) {
    const Arguments::Leaf& leaf = arguments.leaves[index];
    const bool by_storage = as_storages && leaf.storage.is_valid() && leaf.size;
    list.append(by_storage ? nb::object(nb::make_tuple(leaf.storage, reinterpret_cast<uintptr_t>(leaf.data), leaf.size))
                           : leaf.array);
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
      const auto found = known_.find(arguments.key.hash);
      if (found == known_.end() || found->second->key != arguments.key) {
        return run(call, function, pending_key_of(call, arguments));
      }
      scratch->shortcut = found->second;
    }
    Shortcut& shortcut = *scratch->shortcut;
    auto variant =
        std::ranges::find_if(shortcut.recent, [&](auto& each) { return each && each->numbers == arguments.numbers; });
    if (variant == shortcut.recent.end()) {
      variant = &shortcut.recent[shortcut.next++ % shortcut.recent.size()];
      if (!find_variant(shortcut, arguments, scratch->fit, *variant))
        return run(call, function, pending_key_of(call, arguments));
    }
    if (scratch->variant != *variant) scratch->variant = *variant;
    nb::object result = repeat(call, shortcut, *scratch->variant, arguments, timeout);
    return result.is_valid() ? std::move(result) : run(call, function, {});
  }

  void learn(nb::object program, nb::list inputs, nb::list outputs, int flags, nb::handle result, nb::handle ignored,
             Sizing sizing, bool reduces) {
    std::optional<PendingKey> pending = take_pending();
    if (!pending) return;
    auto& [thread, key, numbers, arguments, leaves] = *pending;
    Shortcut shortcut{{}, {}, {}, flags, Shortcut::kNothing, sizing, reduces};
    if (std::ranges::count(arguments, result.ptr()) == 1 && !result.is_none()) {
      shortcut.result = std::ranges::find(arguments, result.ptr()) - arguments.begin();
    } else if (!result.is_none()) {
      if (outputs.size() != 1 || !result.is(outputs[0]) || sizing == Sizing::kFixed) return;
      shortcut.result = Shortcut::kNewOutput;
      leaves.push_back(result.ptr());
    }
    // An array that the call does not move may matter for what it holds.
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
    if (unused.empty()) keep(*pending, std::move(shortcut), program);
  }

  void learn_objects(nb::object program, bool sends, nb::object senders, nb::object unpack) {
    std::optional<PendingKey> pending = take_pending();
    if (!pending || pending->leaves.size() < sends) return;
    keep(*pending,
         {{}, std::vector<size_t>(sends), {}, kComputed, Shortcut::kObjects, Sizing::kObjects, false, senders, unpack},
         program);
  }

 private:
  struct Scratch {
    Arguments arguments;
    Fit fit;
    // The last ones used.
    std::shared_ptr<Shortcut> shortcut;
    std::shared_ptr<Variant> variant;
  };

  std::optional<PendingKey> take_pending() {
    return pending_ && pending_->thread == PyThread_get_thread_ident() ? std::exchange(pending_, {}) : std::nullopt;
  }

  void keep(PendingKey& pending, Shortcut shortcut, nb::handle program) {
    if (++variants_ > kVariantsKept) forget();
    shortcut.key = pending.key;
    std::shared_ptr<Shortcut>& known = known_[pending.key.hash];
    if (!known || known->key != shortcut.key) known = std::make_shared<Shortcut>(std::move(shortcut));
    const std::shared_ptr<const Call>& call = nb::cast<CallHandle&>(program[0]).call;
    known->variants[known->sizing == Sizing::kFixed ? pending.numbers.hash : call->plan->size_class] =
        std::make_shared<Variant>(Variant{pending.numbers, call, nb::borrow(program)});
  }

  void forget() {
    variants_ = 1;
    for (const auto& [hash, shortcut] : std::exchange(known_, {})) shortcut->key.clear();  // so that it matches no call
  }

  // False if the numbers do not fit, or need a plan that it lacks.
  bool find_variant(const Shortcut& shortcut, const Arguments& arguments, Fit& fit,
                    std::shared_ptr<Variant>& variant) const {
    const auto& variants = shortcut.variants;
    if (shortcut.sizing == Sizing::kFixed) {
      const auto found = variants.find(arguments.numbers.hash);
      return found != variants.end() && found->second->numbers == arguments.numbers && (variant = found->second);
    }
    const bool makes_output = shortcut.result == Shortcut::kNewOutput;
    const Arguments::Leaf* in = shortcut.inputs.empty() ? nullptr : &arguments.leaves[shortcut.inputs[0]];
    const Arguments::Leaf* out =
        shortcut.outputs.empty() || makes_output ? nullptr : &arguments.leaves[shortcut.outputs[0]];
    const Call* like = variants.begin()->second->call.get();
    Fitter fitter(arguments, group().rank, group().size, shortcut.reduces, fit);
    if (!fitter.fit(shortcut.sizing, like->kind, in, out, makes_output)) return false;
    if (const Plan& plan = *like->plan; plan.size_class) {
      const auto found = variants.find(size_class(std::max(fit.largest, plan.smallest_class)));
      if (found == variants.end()) return false;
      like = found->second->call.get();
    }
    if (variant.use_count() != 1) variant = std::make_shared<Variant>();
    variant->call = like->with(fit.dimensions);
    variant->numbers = arguments.numbers;
    if (makes_output) variant->out_shape = fit.out_shape;
    return true;
  }

  bool read(const Invocation& call, Arguments& arguments, Seconds& timeout) const {
    arguments.begin(call.self());
    arguments.key.add(reinterpret_cast<uintptr_t>(call.method));
    arguments.key.add(call.positional);
    try {
      for (size_t i = 1; i < call.size(); ++i) {
        if (is_timeout(call, i)) {
          timeout = read_timeout(call.self(), call.values[i]);
        } else if (!read_argument(call, i, arguments)) {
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
    PendingKey pending{PyThread_get_thread_ident(), arguments.key, arguments.numbers};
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
  nb::object repeat(const Invocation& call, const Shortcut& shortcut, const Variant& variant, Arguments& arguments,
                    Seconds timeout) {
    nb::object result = shortcut.result >= 0 ? nb::borrow(argument(call, shortcut.result)) : nb::none();
    if (variant.call->offloaded) {
      return repeat_offloaded(call.self(), shortcut, variant, arguments, timeout, result);
    }
    if (shortcut.result == Shortcut::kNewOutput) {
      result = empty_like(arguments.leaves[shortcut.inputs[0]], variant.out_shape);
      if (!arguments.read_array(result.ptr())) return {};
    }
    note_writes(arguments, shortcut);
    Attempt attempt(*this, call.self(), variant.call);
    for (size_t index : shortcut.inputs) arguments.leaves[index].append_to(attempt.op().in);
    for (size_t index : shortcut.outputs) arguments.leaves[index].append_to(attempt.op().out);
    try {
      attempt.start(shortcut.flags, timeout, arguments.call_key);
    } catch (const Closed&) {
      return {};
    }
    if (shortcut.result == Shortcut::kObjects) return objects_of(attempt, shortcut, arguments);
    if (nb::object given = attempt.result_on_the_spot(result); given.is_valid()) return given;
    return attempt.hand_over(held(arguments, shortcut.inputs, true), held(arguments, shortcut.outputs, true),
                             shortcut.flags, result);
  }

  nb::object repeat_offloaded(nb::handle calls, const Shortcut& shortcut, const Variant& variant,
                              const Arguments& arguments, Seconds timeout, nb::handle result) {
    std::vector<size_t> all = shortcut.inputs;
    all.insert(all.end(), shortcut.outputs.begin(), shortcut.outputs.end());
    nb::list addresses;
    for (size_t index : all) addresses.append(reinterpret_cast<uintptr_t>(arguments.leaves[index].data));
    const nb::object operation = call_method(calls, NAME(_prepare_again), variant.program, held(arguments, all, false),
                                             nb::int_(shortcut.inputs.size()), addresses);
    if (operation.is_none()) return {};
    note_writes(arguments, shortcut);
    return start(calls, variant.program, operation, held(arguments, all, true), 0, timeout, result,
                 to_python(arguments.call_key));
  }

  nb::object objects_of(Attempt& attempt, const Shortcut& shortcut, const Arguments& arguments) const {
    const nb::object own = shortcut.inputs.empty() ? nb::none() : arguments.leaves[0].array;
    // A receive stays open to being cancelled along with earlier ones, which may be larger and so end later.
    const bool is_final = attempt.has_succeeded() && !attempt.op().call->revocable();
    if (const nb::object result = is_final ? plain_objects(attempt.op(), shortcut.senders) : nb::object();
        result.is_valid()) {
      if (nb::object given = attempt.result_on_the_spot(result); given.is_valid()) return given;
    }
    return attempt.hand_over(own, nb::none(), kComputed, result_of(PyMethod_New, shortcut.unpack.ptr(), own.ptr()));
  }

  // Null unless all are plain. This rank's own is the op's input.
  static nb::object plain_objects(const Op& op, nb::handle senders) {
    const auto from = [&](nb::handle sender) {
      const auto blob = op.blobs.find(PyLong_AsSize_t(sender.ptr()));
      if (blob != op.blobs.end()) return unpack_plain({blob->second.data(), blob->second.size()});
      return unpack_plain({op.in.direct(0, op.in.size()), op.in.size()});
    };
    if (!PyTuple_CheckExact(senders.ptr())) return senders.is_none() ? nb::none() : from(senders);
    nb::list objects;
    for (nb::handle sender : nb::borrow<nb::tuple>(senders)) {
      const nb::object object = from(sender);
      if (!object.is_valid()) return {};
      objects.append(object);
    }
    return objects;
  }

  static void note_writes(const Arguments& arguments, const Shortcut& shortcut) {
    if (shortcut.result == Shortcut::kNewOutput) return;
    for (size_t index : shortcut.outputs) {
      if (const Arguments::Leaf& leaf = arguments.leaves[index]; leaf.storage.is_valid()) increment_version(leaf.array);
    }
  }

  const Seconds op_timeout_;
  std::unordered_map<uint64_t, std::shared_ptr<Shortcut>> known_;  // by the hash of their keys
  size_t variants_ = 0;                                            // that have been learnt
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
           nb::arg().none(), nb::arg())
      .def("learn_objects", &Shortcuts::learn_objects, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("fail", &Shortcuts::fail)
      .def("learn", &Shortcuts::learn, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg(), nb::arg());
}

}  // namespace aiocoll
