#include "copier.h"

#include <algorithm>

namespace aiocoll {
namespace {

constexpr size_t kSegment = 64 << 10;

}  // namespace

// Says whether the copy is complete. Unpacking may have to wait for a segment that another op is still to pack.
bool Copier::Copy::step() {
  if (next == end) return true;
  Bytes& segment = (*parcel)[next];
  const Region part = op->message_part(next * kSegment, std::min(kSegment, op->message_size() - next * kSegment));
  if (packing) {
    part.read(segment.at_least(part.size));
  } else if (segment.data()) {
    part.write(std::exchange(segment, {}).data());
  } else {
    return false;
  }
  return ++next == end;
}

void Copier::begin(Copy copy) {
  if (copy.end > 1 || !copy.step()) copies_.emplace(copy.op->id, std::move(copy));
}

std::shared_ptr<Parcel> Copier::pack(Op& op) {
  auto parcel = std::make_shared<Parcel>((op.message_size() + kSegment - 1) / kSegment);
  begin({&op, parcel, true, 0, parcel->size()});
  return parcel;
}

void Copier::unpack(Op& op, std::shared_ptr<Parcel> parcel) { begin({&op, parcel, false, 0, parcel->size()}); }

std::shared_ptr<Parcel> Copier::repack(Op& op) {
  const Copy unpacking = copies_.extract(op.id).mapped();
  begin({&op, unpacking.parcel, true, 0, unpacking.next});
  return unpacking.parcel;
}

Op* Copier::advance() {
  auto turn = copies_.upper_bound(last_served_);
  if (turn == copies_.end()) turn = copies_.begin();
  last_served_ = turn->first;
  return turn->second.step() ? copies_.extract(turn).mapped().op : nullptr;
}

}  // namespace aiocoll
