// Calls whose data a backend moves. Once matched, such an op is ready, and goes to the backend's port. The backend
// releases it when it no longer touches the arrays, and only then can the op end, well or not.
//
// A backend that is aborted may feed its peers garbage, and they cannot tell. Its rank's group is broken by then, and
// confirms nothing more. So an op succeeds only once those who fed it have confirmed it.
#include "core/group.h"

namespace aiocoll {

void Group::hand_over(Op& op) {
  op.ready = true;
  if (op.seq) ++held_;
  if (op.call->ordered && op.peer == rank) op.propose();
  op.backend->hand_over(op);
}

void Group::reject(uint64_t op_id) {
  Visit visit(*this);
  const auto found = live_.find(op_id);
  if (working() && found != live_.end()) give_up(*found->second, Fault::kMismatch);
}

void Group::release(const std::vector<uint64_t>& op_ids) {
  Visit visit(*this);
  for (uint64_t op_id : op_ids) {
    const auto found = live_.find(op_id);
    if (found == live_.end() || !found->second->ready || found->second->released) continue;
    Op& op = *found->second;
    op.released = true;
    if (fault_) {
      if (diagnosis_ends_ == kNever) end(op, Event::kFailed);
    } else if (op.seq) {
      confirmed_.reach(op.seq);
    } else {
      release_message(op);
    }
  }
  confirm_collectives();
}

void Group::release_all() {
  Visit visit(*this);
  if (!fault_ || diagnosis_ends_ != kNever) return;
  while (!live_.empty()) end(*live_.begin()->second, Event::kFailed);
}

void Group::confirm_collectives() {
  if (!working()) return;
  const uint64_t all = confirmed_.spread([&](int peer, uint64_t seq) { post(peer, Frame::kConfirm, encode(seq)); });
  for (; held_ && queue_.front()->seq <= all; --held_) succeed(*queue_.front());
}

// A GPU's send waits for the receiver too: its data may still be in the communicator, which closing would discard.
void Group::release_message(Op& op) {
  if (op.peer == rank) return succeed(op);
  const bool sends = op.call->kind == Call::kSend;
  if (sends || op.call->ordered) post(op.peer, sends ? Frame::kSent : Frame::kReceived);
  if (sends && !op.call->ordered) return succeed(op);
  Messages& messages = sends ? peers_[op.peer].sends : peers_[op.peer].receives;
  messages.released.push_back(op.id);
  confirm_messages(messages);
}

// Both ends' backends take the messages between them in one order.
void Group::confirm_messages(Messages& messages) {
  for (; working() && messages.confirmed && !messages.released.empty(); --messages.confirmed) {
    succeed(*live_.at(messages.released.front()));
    messages.released.pop_front();
  }
}

}  // namespace aiocoll
