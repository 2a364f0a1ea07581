// The layout of the file in which a rank publishes to the others on its host. shm_link.h says how it is used.
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <atomic>

#include "links/link.h"

namespace aiocoll {

constexpr size_t kOutboxBytes[kPurposes] = {1 << 20, 512 << 10};
constexpr uint32_t kCells = 128;
constexpr uint32_t kLent = UINT32_MAX;
constexpr size_t kSmallestLoan = 32 << 10, kLargestLoan = 256 << 10;

struct alignas(64) Cell {
  std::atomic<uint32_t> stamp;  // the message's number, counted from 1; written last
  uint32_t offset;              // in the outbox, or kLent
  Header header;
  char small[24];  // a payload this small shares the cell's cache line, as does a loan's address
};

struct CellQueue {
  alignas(128) std::atomic<uint32_t> used;
  alignas(128) std::atomic<bool> borrows;  // set by a reader that can fetch
  std::atomic<uint32_t> refused, spared;   // stamps: of a loan that it could not fetch, and of one copied instead
  alignas(128) Cell cells[kCells];
};

// What the owner of a file says about itself.
struct alignas(128) Notice {
  // Set when it is about to sleep; whoever then gives it something to do clears this, and wakes it.
  std::atomic<uint32_t> asleep;
  std::atomic<bool> recalled;      // its group broke, so what it lent may have changed
  std::atomic<uintptr_t> address;  // of this field in its own memory, for readers to try fetching
};

// A file holds the outboxes, the spare, the notices, then the queues of each slot.
constexpr size_t kSpareAt = kOutboxBytes[kCollectives] + kOutboxBytes[kMail];
constexpr size_t kNoticesAt = kSpareAt + kLargestLoan;
constexpr size_t kQueuesAt = kNoticesAt + kPurposes * sizeof(Notice);

// One rank's file, mapped.
class SharedFile {
 public:
  static size_t size_for(size_t slots) { return kQueuesAt + slots * kPurposes * sizeof(CellQueue); }
  // An empty file with no name. Not left to Python, which lacks the call if it was built against an old glibc.
  static int create() {
    constexpr unsigned kCloseOnExec = 1;  // glibc names this flag, and wraps the call, only from 2.27
    return checked(syscall(SYS_memfd_create, "aiocoll", kCloseOnExec), "memfd_create");
  }

  SharedFile(int file, size_t slots) : size_(size_for(slots)) {
    struct stat status;
    checked(fstat(file, &status), "fstat");
    if (static_cast<size_t>(status.st_size) < size_) throw ProtocolError("a shared file is too small");
    void* base = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    checked(base == MAP_FAILED ? -1 : 0, "cannot map shared memory");
    base_ = static_cast<char*>(base);
    madvise(base_, size_, MADV_DONTFORK);
  }

  SharedFile(const SharedFile&) = delete;
  ~SharedFile() { munmap(base_, size_); }

  char* outbox(Purpose purpose) const { return base_ + (purpose == kMail ? kOutboxBytes[kCollectives] : 0); }
  char* spare() const { return base_ + kSpareAt; }
  CellQueue& queue(Purpose purpose, size_t slot) const {
    return reinterpret_cast<CellQueue*>(base_ + kQueuesAt)[slot * kPurposes + purpose];
  }

  Notice& notice(Purpose purpose) const { return reinterpret_cast<Notice*>(base_ + kNoticesAt)[purpose]; }

 private:
  char* base_;
  size_t size_;
};

}  // namespace aiocoll
