// Messages through shared memory. Each rank owns a file in which it publishes: a segment is written once to the outbox,
// and a cell that points to it goes to the queue of every reader. Readers write back only how many cells they used.
#pragma once

#include <atomic>
#include <deque>
#include <span>
#include <vector>

#include "memory.h"
#include "message.h"

namespace aiocoll {

enum Purpose { kCollectives, kMail, kPurposes };

constexpr size_t kOutboxBytes[kPurposes] = {1 << 20, 512 << 10};
constexpr uint32_t kCells = 128;

struct alignas(64) Cell {
  std::atomic<uint32_t> stamp;  // the message's number, counted from 1; written last
  uint32_t offset;
  Header header;
  char small[24];  // a payload this small shares the cell's cache line
};

struct CellQueue {
  alignas(128) std::atomic<uint32_t> used;
  alignas(128) Cell cells[kCells];
};

// One rank's file, mapped.
class SharedFile {
 public:
  static size_t size_for(size_t slots);
  SharedFile(const Fd& file, size_t slots);
  SharedFile(const SharedFile&) = delete;
  ~SharedFile();

  char* outbox(Purpose purpose) const;
  CellQueue& queue(Purpose purpose, size_t slot) const;
  // Set by an owner that is about to sleep; whoever then gives it something to do clears this, and wakes it.
  std::atomic<uint32_t>& asleep(Purpose purpose) const;

 private:
  char* base_;
  size_t size_;
};

// This rank's ends of the queues to and from one peer.
class ShmLink {
 public:
  ShmLink(Purpose purpose, const SharedFile& own, size_t own_slot, const SharedFile& peer, size_t peer_slot);

  const Header* peek();
  const char* payload() const;
  void release();
  // Whether the peer slept, and must now be woken.
  bool claim_wake() { return asleep_.load() && asleep_.exchange(0); }
  // The peer has left, so what it has not read must not hold the outbox.
  void forget() { forgotten_ = true; }
  bool has_unread() { return !has_used(written_); }

 private:
  friend class Outbox;
  bool has_used(uint32_t stamp);

  CellQueue &outgoing_, &incoming_;
  const std::span<const char> peer_outbox_;
  std::atomic<uint32_t>& asleep_;
  uint32_t written_ = 0, known_used_ = 0, read_ = 0;
  bool forgotten_ = false;
};

// Hands out this rank's outbox in order, and takes it back as readers finish.
class Outbox {
 public:
  Outbox(Purpose purpose, const SharedFile& own) : data_(own.outbox(purpose)), capacity_(kOutboxBytes[purpose]) {}
  bool publish(std::span<ShmLink* const> readers, const Header& header, const Region& region);

 private:
  struct Lease {
    uint64_t start;
    ShmLink* reader;
    uint32_t stamp;
  };
  char* const data_;
  const size_t capacity_;
  uint64_t head_ = 0;
  std::deque<Lease> leases_;
};

}  // namespace aiocoll
