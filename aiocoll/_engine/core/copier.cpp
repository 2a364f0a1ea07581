#include "core/copier.h"

#include <algorithm>

namespace aiocoll {
namespace {

constexpr size_t kSegment = 64 << 10;

}  // namespace

// Says whether the copy is complete.
bool Copier::Copy::step() {
  if (next == end) return true;
  Bytes& segment = (*parcel)[next];
  const Region part = op->message_part(next * kSegment, std::min(kSegment, op->message_size() - next * kSegment));
  packing ? part.read(segment.at_least(part.size)) : part.write(std::exchange(segment, {}).data());
  return ++next == end;
}

void Copier::begin(Copy copy) {
  if (copy.end <= (busy() ? 0 : 1) && copy.step()) return;
  const uint64_t id = copy.op->id;
  places_.emplace(id, queue_.insert(queue_.end(), std::move(copy)));
}

std::shared_ptr<Parcel> Copier::pack(Op& op) {
  auto parcel = std::make_shared<Parcel>((op.message_size() + kSegment - 1) / kSegment);
  begin({&op, parcel, true, 0, parcel->size()});
  return parcel;
}

void Copier::unpack(Op& op, std::shared_ptr<Parcel> parcel) { begin({&op, parcel, false, 0, parcel->size()}); }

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

}  // namespace aiocoll
