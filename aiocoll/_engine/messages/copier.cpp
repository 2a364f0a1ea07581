#include "messages/copier.h"

#include <algorithm>

namespace aiocoll {

std::shared_ptr<Parcel> Copier::pack(Op& op) {
  auto parcel = parcel_for(op);
  begin({&op, parcel, true, 0, parcel->size()});
  return parcel;
}

// For a receive that has only so many whole segments. A link may have written some of the next, and will write the
// rest of it into the parcel, so that one is copied at once.
std::shared_ptr<Parcel> Copier::pack_first(Op& op, size_t segments) {
  auto parcel = parcel_for(op);
  if (parcel->empty()) parcel->emplace_back();  // even an empty message comes as a segment
  Copy{&op, parcel, true, segments, segments + 1}.step();
  begin({&op, parcel, true, 0, segments});
  return parcel;
}

std::shared_ptr<Parcel> Copier::repack(Op& op) {
  Copy& copy = *places_.at(op.id);
  copy.packing = true;
  copy.end = std::exchange(copy.next, 0);
  return copy.parcel;
}

Op* Copier::advance() {
  Op& op = *queue_.front().op;
  if (!queue_.front().step()) return nullptr;
  queue_.pop_front();
  places_.erase(op.id);
  return &op;
}

void Copier::reset() {
  places_.clear();
  queue_.clear();
}

bool Copier::busy(const Parcel& parcel) const {
  return std::ranges::any_of(queue_, [&](const Copy& copy) { return copy.parcel.get() == &parcel; });
}

std::shared_ptr<Parcel> Copier::parcel_for(const Op& op) {
  return std::make_shared<Parcel>((op.message_size() + kSegment - 1) / kSegment);
}

void Copier::begin(Copy copy) {
  if (copy.end <= (busy() ? 0 : 1) && copy.step()) return;
  const uint64_t id = copy.op->id;
  places_.emplace(id, queue_.insert(queue_.end(), std::move(copy)));
}

// Copies a segment, and says whether the copy is complete.
bool Copier::Copy::step() {
  if (next == end) return true;
  Bytes& segment = (*parcel)[next];
  const Region part = op->message_part(next * kSegment, std::min(kSegment, op->message_size() - next * kSegment));
  packing ? part.read(segment.at_least(part.size)) : part.write(std::exchange(segment, {}).data());
  return ++next == end;
}

}  // namespace aiocoll
