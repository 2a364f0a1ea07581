// Says when an offloaded op may succeed. A backend that is aborted may feed its peers garbage, and they cannot tell.
// Its rank's group is broken by then, and confirms nothing more. So an op succeeds only once its own backend has
// released it, and those who fed it have confirmed that theirs have.
#pragma once

#include <list>

#include "calls/op.h"
#include "control/peers.h"
#include "offload/watermark.h"

namespace aiocoll {

class Confirmations {
 public:
  explicit Confirmations(Peers& peers) : peers_(peers), collectives_(peers.rank, peers.size) {}

  // A GPU's send waits for the receiver too: its data may still be in the communicator, which closing would discard.
  void release(const Op& op) {
    if (op.seq) return collectives_.reach(op.seq);
    const bool sends = op.call->kind == Call::kSend, own = op.peer == peers_.rank;
    if (!own && (sends || op.call->ordered)) peers_.post(op.peer, sends ? Frame::kSent : Frame::kReceived);
    if (own || (sends && !op.call->ordered)) return due_.push_back(op.id);
    Messages& messages = messages_[{op.peer, sends}];
    messages.released.push_back(op.id);
    pair_up(messages);
  }

  void hear(int peer, Frame kind, std::string_view body) {
    if (kind == Frame::kConfirm) return collectives_.hear(peer, decode<uint64_t>(body));
    Messages& messages = messages_[{peer, kind == Frame::kReceived}];
    ++messages.confirmed;
    pair_up(messages);
  }

  // Passes on what is new, and gives the last collective that may succeed.
  uint64_t spread() {
    return collectives_.spread([&](int peer, uint64_t seq) { peers_.post(peer, Frame::kConfirm, encode(seq)); });
  }
  // The sends and receives that may succeed, by id.
  std::vector<uint64_t> take_due() { return std::exchange(due_, {}); }
  std::vector<int> awaited(uint64_t seq) const { return collectives_.awaited(seq); }

 private:
  struct Messages {
    uint64_t confirmed = 0;
    std::list<uint64_t> released;
  };
  // Both ends' backends take the messages between them in one order.
  void pair_up(Messages& messages) {
    for (; messages.confirmed && !messages.released.empty(); --messages.confirmed, messages.released.pop_front()) {
      due_.push_back(messages.released.front());
    }
  }

  Peers& peers_;
  Watermark collectives_;
  std::map<std::pair<int, bool>, Messages> messages_;  // by peer, and by whether this rank sends
  std::vector<uint64_t> due_;
};

}  // namespace aiocoll
