// Messages that wait in this rank's own memory though they may be of any size: those that it sends itself, and those
// that a receive gives back. They are copied a segment at a time, like any others, so that no caller waits for a long
// copy. Copies run one after another, so a message is packed before it is unpacked, even into the array that it came
// from. Guarded by the group's lock.
#pragma once

#include <list>

#include "calls/backend_queue.h"

namespace aiocoll {

// A message in segments, which are freed as they are unpacked.
using Parcel = std::vector<Bytes>;

class Copier {
 public:
  static constexpr size_t kSegment = 128 << 10;  // on the links too, so that each fills one of a parcel's

  // Begins to copy an op's message into a new parcel. A small message may be copied on the spot, so that its op is not
  // busy() afterwards. An empty one always is.
  std::shared_ptr<Parcel> pack(Op& op);
  // Likewise for a receive that has only so many whole segments.
  std::shared_ptr<Parcel> pack_first(Op& op, size_t segments);
  // Begins to copy a parcel into a receive's arrays.
  void unpack(Op& op, std::shared_ptr<Parcel> parcel) { begin({&op, parcel, false, 0, parcel->size()}); }

  // Turns a receive that is unpacking round, to put back what it has taken so far.
  std::shared_ptr<Parcel> repack(Op& op);
  // Copies one segment. Returns an op that has thereby finished, or null.
  Op* advance();
  void reset();
  bool busy() const { return !queue_.empty(); }
  bool busy(const Op& op) const { return places_.contains(op.id); }
  bool busy(const Parcel& parcel) const;

 private:
  struct Copy {
    Op* op;
    std::shared_ptr<Parcel> parcel;
    bool packing;
    size_t next, end;  // segments
    bool step();
  };

  static std::shared_ptr<Parcel> parcel_for(const Op& op);
  void begin(Copy copy);

  std::list<Copy> queue_;
  std::map<uint64_t, std::list<Copy>::iterator> places_;  // by op
};

}  // namespace aiocoll
