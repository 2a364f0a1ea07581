// Carries the notes of meetings.h to and from every peer. They have links of their own, which can always be read.
// Guarded by the group's lock.
#pragma once

#include "collectives/meetings.h"
#include "links/links.h"

namespace aiocoll {

class Announcer {
 public:
  Announcer(int rank, int size, Links& links, Meetings& meetings, std::function<void(int peer)> wake)
      : rank_(rank), size_(size), links_(links), meetings_(meetings), wake_(std::move(wake)) {}

  // Says whether anything moved. Throws as Meetings::hear does.
  bool advance();
  // Has advance() read all that has come from this peer, though no call may be waiting for it.
  void check(int peer) { checking_ |= links_.peek(peer, 0) != nullptr; }
  // The peer has left after sending this many notes, which are all read.
  void drain(int peer, uint64_t notes);
  void reset();

  bool busy() const { return meetings_.pending() || has_unsent() || checking_; }
  bool has_unsent() const { return !meetings_.notes.empty(); }
  bool drained(int peer) const { return peers_.empty() || !peers_[peer].is_owing(); }
  uint64_t sent_to(int peer) const { return peers_.empty() ? 0 : peers_[peer].sent; }
  const std::vector<Wait>& waits() const { return waits_; }

 private:
  struct Peer {
    uint64_t sent = 0, read = 0, to_read = 0;
    uint64_t woken_at = 0;  // how many notes there had been when it was last asked to make room
    bool left = false;
    bool is_owing() const { return read < to_read; }
  };
  void write();
  bool read(int peer);

  const int rank_, size_;
  Links& links_;
  Meetings& meetings_;
  const std::function<void(int)> wake_;
  std::vector<Peer> peers_;  // by rank, once any is needed
  uint64_t dropped_ = 0;     // notes that every peer has been sent
  bool checking_ = false;
  KeyNote heard_;
  std::vector<Wait> waits_;
};

}  // namespace aiocoll
