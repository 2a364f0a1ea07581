#include "offload/confirmations.h"

namespace aiocoll {

// A GPU's send waits for the receiver too: its data may still be in the communicator, which closing would discard.
void Confirmations::release(const Op& op) {
  const bool sends = op.call->kind == Call::kSend, own = op.peer == peers_.rank;
  if (!own && (sends || op.call->ordered)) peers_.post(op.peer, sends ? Frame::kSent : Frame::kReceived);
  if (own || (sends && !op.call->ordered)) return due_.push_back(op.id);
  Messages& messages = messages_[{op.peer, sends}];
  messages.released.push_back(op.id);
  pair_up(messages);
}

void Confirmations::hear(int peer, Frame kind) {
  Messages& messages = messages_[{peer, kind == Frame::kReceived}];
  ++messages.confirmed;
  pair_up(messages);
}

// Both ends' backends take the messages between them in one order.
void Confirmations::pair_up(Messages& messages) {
  for (; messages.confirmed && !messages.released.empty(); --messages.confirmed, messages.released.pop_front()) {
    due_.push_back(messages.released.front());
  }
}

}  // namespace aiocoll
