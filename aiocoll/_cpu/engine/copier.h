// Messages that wait in this rank's own memory though they may be of any size: those that it sends itself, and those
// that a receive gives back. They are copied a segment at a time, like any others, so that no caller waits for a long
// copy. Guarded by the group's lock.
#pragma once

#include "op.h"

namespace aiocoll {

// A message in segments. Each is empty until it has been packed, and again once it has been unpacked.
using Parcel = std::vector<Bytes>;

class Copier {
 public:
  // A small message is copied on the spot, so that its op is not busy() afterwards.
  std::shared_ptr<Parcel> pack(Op& op);
  void unpack(Op& op, std::shared_ptr<Parcel> parcel);
  // Turns a receive that is unpacking round, to put back what it has taken so far.
  std::shared_ptr<Parcel> repack(Op& op);
  // Copies one segment, for each op in turn. Returns an op that has thereby finished, or null.
  Op* advance();
  void drop(const Op& op) { copies_.erase(op.id); }
  void reset() { copies_.clear(); }

  bool busy() const { return !copies_.empty(); }
  bool busy(const Op& op) const { return copies_.contains(op.id); }

 private:
  struct Copy {
    Op* op;
    std::shared_ptr<Parcel> parcel;
    bool packing;
    size_t next, end;  // segments
    bool step();
  };
  void begin(Copy copy);

  std::map<uint64_t, Copy> copies_;  // by op
  uint64_t last_served_ = 0;
};

}  // namespace aiocoll
