#include "group/faults.h"

namespace aiocoll {

constexpr Seconds kDiagnosisTime = 0.07;
// A mismatch says nothing without the other side's call, so it waits this much longer while nobody has given up.
constexpr Seconds kMismatchPatience = 2;

Faults::Faults(OpTable& ops, Peers& peers, Scheduler& scheduler, const EventSink& events, Seconds peer_timeout)
    : ops_(ops), peers_(peers), scheduler_(scheduler), events_(events), peer_timeout_(peer_timeout) {}

Status Faults::status_of(int rank) {
  Status status = rank == peers_.rank ? scheduler_.status(nullptr) : peers_.status(rank);
  status.other_end = peers_.sighting(rank).other_end;
  if (unanswered_.contains(rank) && status.presence == Presence::kPresent) status.presence = Presence::kUnanswered;
  return status;
}

void Faults::flag_at(volatile int* flag) {
  flag_ = flag;
  if (fault_) *flag = 1;
}

// From within a handler.
void Faults::break_on_exception() {
  try {
    throw;
  } catch (const Mismatch& found) {
    found.keyed ? mismatch({0, found.keyed->signature()}, found.keyed, -1)
                : mismatch({found.seq}, scheduler_.find({found.seq}), -1);
  } catch (const KeyedMismatch& found) {
    mismatch({}, ops_.live(found.call), -1, found.signatures);
  } catch (const MailMismatch& found) {
    mismatch({0, found.signature}, found.receive, found.receive->peer);
  } catch (const std::bad_alloc&) {
    break_with("it ran out of memory");
  } catch (const std::system_error& error) {
    fail_on_resource_error(error);
  } catch (const std::exception& error) {
    break_with(error.what());
  }
}

void Faults::give_up(Op& op, Fault::Kind kind) {
  if (op.is_detached || (op.keyed() && kind != Fault::kMismatch && give_up_keyed(op, kind))) return;
  if (op.detaches && kind == Fault::kCancel && op.can_copy_arrays()) {
    op.given_up = Op::GivenUp::kCancelled;
    return guarded([&] { scheduler_.detach(op); });
  }
  Mailbox& mailbox = scheduler_.mailbox();
  // A copy within this rank waits for nobody, so it is left to finish. A receive can still give its message back.
  if (mailbox.copying(op)) {
    ops_.clear_deadline(op);
    if (kind == Fault::kCancel && op.call->kind == Call::kReceive && !op.is_unwanted())
      guarded([&] { mailbox.put_back(op); });
    return;
  }
  if (mailbox.withdraw(op))
    return ops_.end(op, kind == Fault::kTimeout ? Completion::kExpired : Completion::kWithdrawn);
  if (op.call->revocable()) {
    ops_.clear_deadline(op);
    if (kind == Fault::kTimeout) op.given_up = Op::GivenUp::kTimedOut;
    return guarded([&] { mailbox.put_back(op); });
  }
  op.given_up = Op::GivenUp::kBrokeGroup;
  diagnose({kind, peers_.rank, describe(&op), op.timeout, {}, {scheduler_.status(&op)}},
           {op.seq, op.keyed() ? op.signature() : 0}, op.peer);
}

// Says whether the group is spared. Once all have come a call needs only the engines, and most end in a moment. So
// that is given to one that has timed out, or is large. One whose arrays cannot be copied gets as long as a silent
// peer.
bool Faults::give_up_keyed(Op& op, Fault::Kind kind) {
  const bool is_cancel = kind == Fault::kCancel, is_first = !op.is_unwanted();
  if (is_cancel ? op.given_up == Op::GivenUp::kCancelled : op.is_on_last_deadline) return is_cancel;
  if (is_cancel || is_first) op.given_up = is_cancel ? Op::GivenUp::kCancelled : Op::GivenUp::kTimedOut;
  guarded([&] {
    if (is_first && scheduler_.withdraw(op)) return;
    if (is_cancel) scheduler_.retire_key(op);
    if (is_first && (!is_cancel || op.is_bulk())) return ops_.postpone_deadline(op, kDiagnosisTime);
    if (scheduler_.detach(op)) return is_cancel ? void() : scheduler_.retire_key(op);
    if (!std::exchange(op.is_on_last_deadline, true)) ops_.postpone_deadline(op, peer_timeout_);
  });
  return true;
}

void Faults::break_for(int lost) {
  if (working()) adopt(about(Fault::kLost, lost));
}

void Faults::break_link(int peer, int error) {
  if (!working() || !peers_.present(peer)) return;
  Fault fault = about(Fault::kLink, peer);
  fault.reason = error ? std::generic_category().message(error) : "Connection closed";
  if (error == Tls::kForged) fault.reason = "TLS found that bytes had been changed on their way";
  adopt(std::move(fault));
  tell_peers();
}

void Faults::fail_on_resource_error(const std::system_error& error) {
  const bool descriptors = error.code().value() == EMFILE || error.code().value() == ENFILE;
  if (!descriptors) return break_with(error.what());
  break_with("pid " + std::to_string(getpid()) +
             " ran out of file descriptors while opening a link; raise its `ulimit -n`, or close some groups");
}

void Faults::break_with(std::string reason) {
  if (!working()) return;
  halt({Fault::kAbort, peers_.rank, {}, 0, std::move(reason), {}});
  conclude();
}

void Faults::adopt(Fault fault) {
  if (!working()) return;
  halt(std::move(fault));
  settle();
}

std::string Faults::answer(Query query) {
  const Status status = scheduler_.status(scheduler_.find(query.call));
  return status.asked.seq && fingerprint(status) == query.fingerprint ? "" : encode(status);
}

void Faults::hear_answer(int peer, std::string_view answer) {
  if (!answer.empty()) {
    peers_.update(peer, decode<Status>(answer), true);
  } else if (diagnosing()) {
    peers_.update(peer, fault_->statuses.front(), true);
  }
  stop_asking(peer);
}

void Faults::stop_asking(int peer) {
  if (unanswered_.erase(peer) && unanswered_.empty()) conclude();
}

void Faults::hurry(Seconds deadline) {
  if (diagnosing()) diagnosis_ends_ = std::min(diagnosis_ends_, std::max(deadline, now()) + kDiagnosisTime);
}

void Faults::conclude() {
  for (int peer = 0; diagnosing() && peer < peers_.size; ++peer) {
    if (peer != peers_.rank && (fault_->call.peer < 0 || peer == fault_->call.peer))
      fault_->statuses.push_back(status_of(peer));
  }
  fault_->statuses = merge_alike(std::move(fault_->statuses));
  diagnosis_ends_ = kNever;
  unanswered_.clear();
  tell_peers();
  settle();
}

void Faults::tell_peers() {
  if (fault_ && !std::exchange(told_, true)) peers_.tell_all(Frame::kFault, encode(*fault_));
}

void Faults::tell_again(int peer) {
  if (told_) peers_.post(peer, Frame::kFault, encode(*fault_));
}

Fault Faults::about(Fault::Kind kind, int peer) {
  return {kind, peers_.rank, describe(scheduler_.first_collective()), 0, {}, {status_of(peer)}};
}

void Faults::mismatch(CallId call, const Record* own, int peer, std::span<const uint64_t> signatures) {
  if (!working()) return;
  Fault fault{Fault::kMismatch, peers_.rank, describe(own), 0, {}, {scheduler_.status(own)}};
  fault.call.seq = call.seq;
  diagnose(std::move(fault), call, peer, signatures);
}

// Asks one peer, or with -1 all of them, what it called. Their engines answer, so no GIL is needed. Keyed calls that
// differ are found by their `signatures`.
void Faults::diagnose(Fault fault, CallId call, int only, std::span<const uint64_t> signatures) {
  const Seconds deadline = ops_.next_deadline();
  halt(std::move(fault));
  diagnosis_ends_ = now() + kDiagnosisTime + (fault_->kind == Fault::kMismatch ? kMismatchPatience : 0);
  hurry(deadline);
  Query query{call, fingerprint(fault_->statuses.front())};
  for (int peer = 0; peer < peers_.size; ++peer) {
    if (peer == peers_.rank || (only >= 0 && peer != only) || !peers_.present(peer)) continue;
    if (!signatures.empty()) query.call.signature = signatures[peer];
    peers_.post(peer, Frame::kQuery, encode(query));
    unanswered_.insert(peer);
  }
  if (unanswered_.empty()) conclude();
}

void Faults::halt(Fault fault) {
  fault_ = std::make_shared<Fault>(std::move(fault));
  if (flag_) *flag_ = 1;
  scheduler_.halt();
  ops_.clear_deadlines();
}

// The callers first, or the control thread would have the GIL while their errors wait.
void Faults::settle() {
  ops_.end_if(Completion::kFailed, [](const Op& op) { return op.phase != Op::Phase::kWithBackend; });
  events_.emit(events::Broke{});
}

}  // namespace aiocoll
