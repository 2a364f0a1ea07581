// Says when an offloaded op may succeed. A backend that is aborted may feed its peers garbage, and they cannot tell.
// Its rank's group is broken by then, and confirms nothing more. So an op succeeds only once its own backend has
// released it, and those who fed it have confirmed that theirs have. This keeps count for messages, and confirmer.h
// for collectives.
#pragma once

#include <list>

#include "calls/op.h"
#include "control/peers.h"

namespace aiocoll {

class Confirmations {
 public:
  explicit Confirmations(Peers& peers) : peers_(peers) {}

  // Notes that this rank's backend has finished with the op.
  void release(const Op& op);
  // Takes a peer's confirmation.
  void hear(int peer, Frame kind);
  // Takes the ids of the sends and receives that may succeed.
  std::vector<uint64_t> take_due() { return std::exchange(due_, {}); }

 private:
  struct Messages {
    uint64_t confirmed = 0;
    std::list<uint64_t> released;
  };
  void pair_up(Messages& messages);

  Peers& peers_;
  std::map<std::pair<int, bool>, Messages> messages_;  // by peer, and by whether this rank sends
  std::vector<uint64_t> due_;
};

}  // namespace aiocoll
