#include "core/faults.h"

namespace aiocoll {

constexpr Seconds kDiagnosisTime = 0.07;

Status Faults::status_of(int rank) {
  if (rank == peers_.rank) return scheduler_.status(nullptr);
  Status status = peers_.status(rank);
  if (unanswered_.contains(rank) && status.presence == Presence::kPresent) status.presence = Presence::kUnanswered;
  return status;
}

void Faults::flag_at(volatile int* flag) {
  flag_ = flag;
  if (fault_) *flag = 1;
}

void Faults::break_for_exception() {
  try {
    throw;
  } catch (const Mismatch& found) {
    mismatch({found.seq}, scheduler_.find({found.seq}), -1);
  } catch (const MailMismatch& found) {
    mismatch({0, found.signature}, found.receive, found.receive->peer);
  } catch (const std::bad_alloc&) {
    break_with("it ran out of memory");
  } catch (const std::exception& error) {
    break_with(error.what());
  }
}

void Faults::give_up(Op& op, Fault::Kind kind) {
  Mailbox& mailbox = scheduler_.mailbox();
  // A copy within this rank waits for nobody, so it is left to finish. A receive can still give its message back.
  if (mailbox.copying(op)) {
    ops_.clear_deadline(op);
    if (kind == Fault::kCancel && op.call->kind == Call::kReceive && !op.returning)
      guarded([&] { mailbox.put_back(op); });
    return;
  }
  if (mailbox.withdraw(op)) return ops_.end(op, kind == Fault::kTimeout ? Event::kExpired : Event::kWithdrawn);
  op.at_fault = true;
  diagnose({kind, peers_.rank, describe(&op), op.timeout, {}, {scheduler_.status(&op)}}, {op.seq}, op.peer);
}

void Faults::mismatch(CallId call, const Record* own, int peer) {
  if (!working()) return;
  Fault fault{Fault::kMismatch, peers_.rank, describe(own), 0, {}, {scheduler_.status(own)}};
  fault.call.seq = call.seq;
  diagnose(std::move(fault), call, peer);
}

void Faults::break_for(int lost, int origin) {
  if (working()) adopt({Fault::kLost, origin, describe(scheduler_.first_collective()), 0, {}, {status_of(lost)}});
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

// Asks one peer, or with -1 all of them, what it called. Their engines answer, so no GIL is needed.
void Faults::diagnose(Fault fault, CallId call, int only) {
  halt(std::move(fault));
  diagnosis_ends_ = now() + kDiagnosisTime;
  for (int peer = 0; peer < peers_.size; ++peer) {
    if (peer == peers_.rank || (only >= 0 && peer != only) || peers_.presence(peer) != Presence::kPresent) continue;
    peers_.post(peer, Frame::kQuery, encode(call));
    unanswered_.insert(peer);
  }
  if (unanswered_.empty()) conclude();
}

void Faults::stop_asking(int peer) {
  if (unanswered_.erase(peer) && unanswered_.empty()) conclude();
}

void Faults::halt(Fault fault) {
  fault_ = std::make_shared<Fault>(std::move(fault));
  if (flag_) *flag_ = 1;
  scheduler_.halt();
  ops_.clear_deadlines();
}

void Faults::conclude() {
  for (int peer = 0; diagnosing() && peer < peers_.size; ++peer) {
    if (peer != peers_.rank && (fault_->call.seq || peer == fault_->call.peer))
      fault_->statuses.push_back(status_of(peer));
  }
  diagnosis_ends_ = kNever;
  unanswered_.clear();
  tell_peers();
  settle();
}

void Faults::tell_peers() {
  if (fault_ && !std::exchange(told_, true)) peers_.tell_all(Frame::kFault, encode(*fault_));
}

void Faults::settle() {
  on_broken_();
  ops_.end_if(Event::kFailed, [](const Op& op) { return !op.ready || op.released; });
}

}  // namespace aiocoll
