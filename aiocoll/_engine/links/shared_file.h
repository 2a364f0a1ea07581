// The layout of the file in which a rank publishes to the others on its host. shm_link.h says how it is used.
#pragma once

#include <atomic>

#include "base/memory_file.h"
#include "links/link.h"

namespace aiocoll {

constexpr size_t kOutboxBytes[kPurposes] = {1 << 20, 512 << 10, 1 << 20, 64 << 10, 64 << 10};
constexpr uint32_t kCells = 128;
constexpr uint32_t kLent = UINT32_MAX;
constexpr uint64_t kNowhere = UINT64_MAX, kInSlot = kNowhere - 1;
constexpr size_t kSmallestLoan = 32 << 10;

struct alignas(64) Cell {
  std::atomic<uint32_t> stamp;  // the message's number, counted from 1; written last
  uint32_t offset;              // in the outboxes, or kLent
  Header header;
  struct Places {
    uint64_t loan, write_back;  // offsets in the sender's heap, or kNowhere; the second may be kInSlot
  };
  union {
    char small[sizeof(Places)];  // a payload this small shares the cell's cache line
    Places places;
  };
};

struct CellQueue {
  alignas(128) std::atomic<uint32_t> used;
  std::atomic<uint32_t> writing;        // the cell, counted from 1, for which the reader is writing back; or 0
  alignas(128) std::atomic<bool> maps;  // set by a reader that has the owner's heap
  int32_t reader;                       // its rank
  alignas(128) Cell cells[kCells];
};

// What the owner of a file says about itself.
struct alignas(128) Notice {
  // Set when it is about to sleep; whoever then gives it something to do clears this, and wakes it.
  std::atomic<uint32_t> asleep;
  std::atomic<bool> recalled;  // its group broke, so what it lent may have changed
};

// One rank's file for one purpose, mapped. It holds the outboxes, the notice, and a queue for each slot.
//
// Where memory is short, touching a page that does not exist yet raises SIGBUS. So the notice and the queues exist from
// the start, and the owner reserves the rest before it first writes there.
class SharedFile {
 public:
  // Makes a file, which each rank then maps with the constructor.
  static Fd create(Purpose purpose, size_t slots);
  SharedFile(const Fd& file, Purpose purpose, size_t slots);
  SharedFile(const SharedFile&) = delete;
  ~SharedFile() { munmap(base_, size_); }

  // Makes the pages from the offset `reserved` up to `end` exist, and moves that on. A kernel older than 5.14 cannot,
  // and makes each as it is touched.
  void reserve(size_t& reserved, const char* end);

  std::span<char> outboxes() const { return {base_, notice_at_}; }
  Notice& notice() const { return *reinterpret_cast<Notice*>(base_ + notice_at_); }
  CellQueue& queue(size_t slot) const { return reinterpret_cast<CellQueue*>(&notice() + 1)[slot]; }

 private:
  static size_t notice_at(Purpose purpose, size_t slots);
  static size_t size_for(Purpose purpose, size_t slots);

  const size_t notice_at_, size_;
  char* base_;
};

}  // namespace aiocoll
