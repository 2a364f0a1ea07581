// Messages that wait in this rank's own memory though they may be of any size: those that it sends itself, and those
// that a receive gives back. They are copied a segment at a time, like any others, so that no caller waits for a long
// copy. Copies run one after another, so a message is packed before it is unpacked, even into the array that it came
// from. Guarded by the group's lock.
#pragma once

#include <algorithm>
#include <list>

#include "calls/event_queue.h"

namespace aiocoll {

// A message in segments, which are freed as they are unpacked.
using Parcel = std::vector<Bytes>;

class Copier {
 public:
  static constexpr size_t kSegment = 128 << 10;  // on the links too, so that each fills one of a parcel's

  // A small message may be copied on the spot, so that its op is not busy() afterwards. An empty one always is.
  std::shared_ptr<Parcel> pack(Op& op) {
    auto parcel = parcel_for(op);
    begin({&op, parcel, true, 0, parcel->size()});
    return parcel;
  }

  // For a receive that has only so many whole segments. A link may have written some of the next, and will write the
  // rest of it into the parcel, so that one is copied at once.
  std::shared_ptr<Parcel> pack_first(Op& op, size_t segments) {
    auto parcel = parcel_for(op);
    if (parcel->empty()) parcel->emplace_back();  // even an empty message comes as a segment
    Copy{&op, parcel, true, segments, segments + 1}.step();
    begin({&op, parcel, true, 0, segments});
    return parcel;
  }

  void unpack(Op& op, std::shared_ptr<Parcel> parcel) { begin({&op, parcel, false, 0, parcel->size()}); }

  // Turns a receive that is unpacking round, to put back what it has taken so far.
  std::shared_ptr<Parcel> repack(Op& op) {
    Copy& copy = *places_.at(op.id);
    copy.packing = true;
    copy.end = std::exchange(copy.next, 0);
    return copy.parcel;
  }

  // Copies one segment. Returns an op that has thereby finished, or null.
  Op* advance() {
    Op& op = *queue_.front().op;
    if (!queue_.front().step()) return nullptr;
    queue_.pop_front();
    places_.erase(op.id);
    return &op;
  }

  void reset() {
    places_.clear();
    queue_.clear();
  }

  bool busy() const { return !queue_.empty(); }
  bool busy(const Op& op) const { return places_.contains(op.id); }
  bool busy(const Parcel& parcel) const {
    return std::ranges::any_of(queue_, [&](const Copy& copy) { return copy.parcel.get() == &parcel; });
  }

 private:
  struct Copy {
    Op* op;
    std::shared_ptr<Parcel> parcel;
    bool packing;
    size_t next, end;  // segments
    // Says whether the copy is complete.
    bool step() {
      if (next == end) return true;
      Bytes& segment = (*parcel)[next];
      const Region part = op->message_part(next * kSegment, std::min(kSegment, op->message_size() - next * kSegment));
      packing ? part.read(segment.at_least(part.size)) : part.write(std::exchange(segment, {}).data());
      return ++next == end;
    }
  };

  static std::shared_ptr<Parcel> parcel_for(const Op& op) {
    return std::make_shared<Parcel>((op.message_size() + kSegment - 1) / kSegment);
  }

  void begin(Copy copy) {
    if (copy.end <= (busy() ? 0 : 1) && copy.step()) return;
    const uint64_t id = copy.op->id;
    places_.emplace(id, queue_.insert(queue_.end(), std::move(copy)));
  }

  std::list<Copy> queue_;
  std::map<uint64_t, std::list<Copy>::iterator> places_;  // by op
};

}  // namespace aiocoll
