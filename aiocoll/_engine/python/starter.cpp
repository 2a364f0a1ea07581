#include "python/starter.h"

#include "python/arguments.h"
#include "python/py_work.h"

namespace nb = nanobind;

namespace aiocoll {

constexpr int kHabit = 16;  // times running

void Starter::give_futures(nb::object scope) {
  running_loop_ = nb::module_::import_("asyncio").attr("_get_running_loop");
  scope_ = std::move(scope);
}

nb::object Starter::start(nb::handle calls, nb::handle program, nb::handle source, nb::handle target, int flags,
                          Seconds timeout, nb::handle result, nb::bytes key) {
  const CallHandle& call = nb::cast<const CallHandle&>(program[0]);
  // For an offloaded call `source` is the operation, which says where it is to go and what the engine swaps first.
  auto* backend = call.call->offloaded ? nb::cast<BackendQueueHandle*>(attribute(source, NAME(queue))) : nullptr;
  Attempt attempt(*this, calls, call.call);
  append_arrays(attempt.op().in, backend ? attribute(source, NAME(source)) : source, false);
  if (!append_arrays(attempt.op().out, backend ? attribute(source, NAME(target)) : target, true)) {
    throw std::invalid_argument("the arrays do not fit the call");
  }
  nb::object why_closed;
  try {
    backend ? attempt.start_offloaded(*backend, source, flags, timeout, {key.c_str(), key.size()})
            : attempt.start(flags, timeout, {key.c_str(), key.size()});
  } catch (const Closed& closed) {
    why_closed = nb::str(closed.what());
  }
  if (why_closed.is_valid()) return call_method(calls, NAME(_on_closed), program, why_closed);
  // Python runs before the caller has the result, and if that is interrupted a receive must be undone.
  if (call.call->kind != Call::kReceive && !(flags & kComputed)) {
    if (nb::object given = attempt.result_on_the_spot(result); given.is_valid()) return given;
  }
  return attempt.hand_over(source, target, flags, result);
}

nb::object Starter::fail(nb::handle calls, nb::handle program) {
  return Attempt(*this, calls, nb::cast<const CallHandle&>(program[0]).call)
      .hand_over(nb::none(), nb::none(), 0, nb::none());
}

int Starter::traverse(visitproc visit, void* arg) const {
  if (!spare_) return 0;
  for (const nb::object* each : {&spare_->waiter, &spare_->loop, &spare_->keywords}) Py_VISIT(each->ptr());
  return 0;
}

Starter::Attempt::Attempt(Starter& starter, nb::handle calls, const std::shared_ptr<const Call>& call)
    : starter_(starter), calls_(calls), call_(call), scratch_(starter.spare_) {
  if (starter.scope_.is_valid()) find_loop();
  if (call->kind == Call::kReceive) make_work();  // while its message is on the way
  if (scratch_->op) {
    scratch_->op->renew();
  } else {
    scratch_->op = std::make_unique<Op>();
    scratch_->op->completion = scratch_->completion = std::make_shared<Completion>();
  }
}

void Starter::Attempt::make_work() {
  if (scratch_->queue && !work_.is_valid()) work_ = new_work(scratch_->keywords);
}

// A loop runs each callback in a context. So it still runs if this thread has neither entered nor left one since.
void Starter::Attempt::find_loop() {
  const PyThreadState& thread = *PyThreadState_Get();
  const std::pair step(thread.id, thread.context_ver);
  if (scratch_->queue && scratch_->step == step) return;
  if (!scratch_->queue || !result_of(PyObject_CallNoArgs, starter_.running_loop_.ptr()).is(scratch_->loop)) {
    scratch_->queue = {};
    scratch_->waiter = call_method(calls_, NAME(_loop_waiter));
    scratch_->keywords = nb::dict();
    scratch_->keywords[NAME(loop)] = scratch_->loop = scratch_->waiter.attr(NAME(loop));
    scratch_->queue = attribute(scratch_->waiter, NAME(queue)).ptr();
  }
  scratch_->step = step;
}

void Starter::Attempt::start(int flags, Seconds timeout, std::string_view key) {
  std::unique_ptr<Op> op = std::move(scratch_->op);
  op->started = now();
  op->in_place = flags & kInPlace;
  op->snapshot = flags & kSnapshot;
  op->detaches = flags & kDetaches;
  if (flags & kHeld) op->phase = Op::Phase::kHeld;
  op->call = call_;
  op->set_key(key);
  if (op->input().size() < call_->lengths.in_bytes || op->out.size() < call_->lengths.out_bytes) {
    throw std::invalid_argument("the arrays do not fit the call");
  }
  id_ = op->id = ++last_id;
  op->label = op->call->label;
  op->peer = op->call->peer;
  find_site(op->site);
  op->timeout = timeout;
  const bool has_loop = scratch_->queue.is_valid(), blocks = starter_.gives_values_;
  const bool collective = call_->kind == Call::kCollective;
  Site& site = *(site_ = op->site.get());  // which outlives the op
  const bool waits = blocks || site.waits_soon.load(std::memory_order_relaxed);
  // Waiting within the start is the quickest, but a receive may be posted ahead of the very send that it waits for.
  const bool waits_next = collective || site.waited_directly.load(std::memory_order_relaxed) >= kHabit;
  const bool spins = blocks || (waits && waits_next && (!has_loop || queue().may_spin));
  const Owned<Group>& group = starter_.group_.group;
  scratch_->op = group->start(std::move(op), {waits, spins, has_loop});
  if (spins && !scratch_->op && !call_->offloaded) {
    site.waited_directly.store(0, std::memory_order_relaxed);
    if (has_loop) queue().may_spin = false;
  }
  if (has_loop && !(collective && key.empty() && scratch_->op) && group->busy()) queue().attend(group);
}

// A GPU's call takes longer than `hold`, so only a caller who would do nothing but wait is kept for it.
void Starter::Attempt::start_offloaded(BackendQueueHandle& backend, nb::handle operation, int flags, Seconds timeout,
                                       std::string_view key) {
  nb::object reference = nb::weakref(operation);
  op().backend = backend.queue.get();
  CallerLaunch launch(backend, operation);
  start(flags, timeout, key);
  backend.entries.emplace(id_, reference.release().ptr());
  const Owned<Group>& group = starter_.group_.group;
  const bool has_loop = scratch_->queue.is_valid();
  const bool loop_is_free = !has_loop || (queue().may_spin && !queue().queue->size());
  std::atomic<int>& habit = site_->waited_directly;
  const bool waits = starter_.gives_values_ || (habit >= kHabit && loop_is_free);
  const Seconds deadline = waits ? now() + group->pacing.spin : 0;
  const bool is_over = launch && launch.run(*group.get(), id_, *scratch_->completion, deadline);
  // A miss now and then should not send the next calls the long way.
  if (launch && waits) habit = is_over ? std::min(habit + 1, 4 * kHabit) : std::clamp(habit - kHabit, 0, 3 * kHabit);
  if (has_loop && !is_over && (waits || group->busy())) queue().may_spin = false;
  if (has_loop && group->busy()) queue().attend(group);
}

nb::object Starter::Attempt::result_on_the_spot(nb::handle result) {
  if (!scratch_->op) return {};
  // A receive can be undone only until its result is handed over, so a signal that came meanwhile raises first.
  if (op().call->kind == Call::kReceive && into_python(PyErr_CheckSignals) < 0)
    return interrupt_.emplace(), nb::object();
  if (starter_.gives_values_) return nb::borrow(result);
  if (!scratch_->queue || op().ended >= queue().next_turn(starter_.group().pacing)) return {};
  make_work();
  give_result(work_, result);
  return std::move(work_);
}

nb::object Starter::Attempt::hand_over(nb::handle source, nb::handle target, int flags, nb::handle result) {
  std::shared_ptr<Completion> completion =
      scratch_->op ? std::make_shared<Completion>() : std::move(scratch_->completion);
  if (scratch_->op) {
    const bool is_needed = id_ && (call_->revocable() || op().keyed() || !op().blobs.empty());
    completion->end(id_ ? Completion::kSucceeded : Completion::kFailed, is_needed ? std::move(scratch_->op) : nullptr);
  }
  const nb::object handle = nb::inst_alloc(starter_.completion_type_);
  auto& call = *new (nb::inst_ptr<CompletionHandle>(handle))
                   CompletionHandle(starter_.group_, id_, std::move(completion), call_);
  nb::inst_mark_ready(handle);
  call.dispatcher = starter_.dispatcher_;
  call.source = nb::borrow(source);
  call.target = nb::borrow(target);
  call.result = nb::borrow(result);
  call.flags = flags;
  CallGuard::own(handle);
  if (interrupt_) throw std::move(*interrupt_);
  if (flags & kAtOnce) call_method(handle, NAME(finish_at_once));
  if (!scratch_->queue) return call_method(calls_, NAME(_hand_over), handle);
  nb::object work = give_future(handle);
  if (flags & kAtOnce) settle(work);
  return work;
}

nb::object Starter::Attempt::give_future(nb::handle handle) {
  const CompletionHandle& call = completion_of(handle);
  make_work();
  give_call(work_, handle, scratch_->queue);
  PyObject* found;
  if (PyContextVar_Get(starter_.scope_.ptr(), nullptr, &found) < 0) throw nb::python_error();
  const nb::object scope = nb::steal(found);
  const bool needs_pins =
      !call.completion->ended() && !(keeps_its_memory(call.source) && keeps_its_memory(call.target));
  if (needs_pins || !scope.is_none()) call_method(calls_, NAME(_keep_track), work_, handle, scope);
  return std::move(work_);
}

}  // namespace aiocoll
