#include "collectives/announcer.h"

namespace aiocoll {

constexpr uint64_t kNotesPerWake = 256;

bool Announcer::advance() {
  peers_.resize(size_);
  waits_.clear();
  const uint64_t before = links_.progress();
  checking_ = false;
  for (int rank = 0; rank < size_; ++rank) {
    const Peer& peer = peers_[rank];
    if (rank == rank_ || (peer.left && !peer.is_owing())) continue;
    if (!read(rank)) waits_.push_back({rank, false});
    checking_ |= (peer.is_owing() || links_.mid_message(rank)) && !links_.failed(rank);
  }
  if (has_unsent()) write();
  links_.flush();
  return links_.progress() != before;
}

void Announcer::drain(int peer, uint64_t notes) {
  peers_.resize(size_);
  peers_[peer].left = true;
  peers_[peer].to_read = notes;
  checking_ |= !drained(peer);
}

void Announcer::reset() {
  meetings_.reset();
  peers_.clear();
  dropped_ = 0;
  waits_.clear();
  checking_ = false;
}

void Announcer::write() {
  std::deque<KeyNote>& notes = meetings_.notes;
  const uint64_t end = dropped_ + notes.size();
  uint64_t least = end;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_ || peers_[rank].left) continue;
    uint64_t& sent = peers_[rank].sent;
    for (; sent < end; ++sent) {
      auto& [kind, key, back, check, value] = notes[sent - dropped_];
      const Header header{value, check, back, static_cast<uint32_t>(key.size()), kind};
      if (!links_.send({&rank, 1}, header, {key.data(), key.size()})) break;
    }
    if (sent < end) waits_.push_back({rank, true});
    // One that makes no keyed calls reads only when asked, and while others read, nothing looks stalled.
    if (uint64_t& woken_at = peers_[rank].woken_at; sent < end && end >= woken_at + kNotesPerWake)
      woken_at = end, wake_(rank);
    least = std::min(least, sent);
  }
  for (; dropped_ < least; ++dropped_) notes.pop_front();
}

bool Announcer::read(int peer) {
  const Header* header = links_.peek(peer, 0);
  if (header && header->size > kMaxKey) throw ProtocolError("a key is too long");
  const char* key = header ? links_.payload(peer) : nullptr;
  if (!key) return false;
  heard_.kind = static_cast<KeyNote::Kind>(header->kind);
  heard_.key.assign(key, header->size);
  heard_.back = header->total, heard_.check = header->signature, heard_.value = header->id;
  links_.release(peer);
  ++peers_[peer].read;
  checking_ |= !meetings_.pending();  // or a peer that has many to send would have to wake this rank for each
  meetings_.hear(peer, heard_);
  return true;
}

}  // namespace aiocoll
