// The layout of the file in which a rank publishes to the others on its host. shm_link.h says how it is used.
#pragma once

#include <fcntl.h>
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
  uint32_t offset;              // in the outboxes, or kLent
  Header header;
  char small[16];  // a payload this small shares the cell's cache line, as does a loan's address
};

struct CellQueue {
  alignas(128) std::atomic<uint32_t> used;
  alignas(128) std::atomic<bool> borrows;  // set by a reader that can fetch
  std::atomic<uint32_t> refused, spared;   // stamps: of a loan that it could not fetch, and of one copied instead
  int32_t reader;                          // its rank
  alignas(128) Cell cells[kCells];
};

// What the owner of a file says about itself.
struct alignas(128) Notice {
  // Set when it is about to sleep; whoever then gives it something to do clears this, and wakes it.
  std::atomic<uint32_t> asleep;
  std::atomic<bool> recalled;      // its group broke, so what it lent may have changed
  std::atomic<uintptr_t> address;  // of this field in its own memory, for readers to try fetching
};

// One rank's file for one purpose, mapped. It holds the outboxes, the spare, the notice, and a queue for each slot.
//
// Where memory is short, touching a page that does not exist yet raises SIGBUS. So the notice and the queues exist from
// the start, and the owner reserves the rest before it first writes there.
class SharedFile {
 public:
  // With no name. Not left to Python, which lacks the call if it was built against an old glibc.
  static Fd create(Purpose purpose, size_t slots) {
    constexpr unsigned kCloseOnExec = 1;  // glibc names this flag, and wraps the call, only from 2.27
    Fd file(checked(syscall(SYS_memfd_create, "aiocoll", kCloseOnExec), "cannot create shared memory"));
    checked(fchmod(file.get(), 0600), "fchmod");
    const size_t start = notice_at(purpose, slots);
    do {
      errno = posix_fallocate(file.get(), start, size_for(purpose, slots) - start);
    } while (errno == EINTR);
    checked(-errno, "cannot reserve shared memory");
    return file;
  }

  SharedFile(const Fd& file, Purpose purpose, size_t slots)
      : notice_at_(notice_at(purpose, slots)), size_(size_for(purpose, slots)) {
    struct stat status;
    checked(fstat(file.get(), &status), "fstat");
    if (static_cast<size_t>(status.st_size) < size_) throw ProtocolError("a shared file is too small");
    void* base = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    checked(base == MAP_FAILED ? -1 : 0, "cannot map shared memory");
    base_ = static_cast<char*>(base);
    madvise(base_, size_, MADV_DONTFORK);
  }

  SharedFile(const SharedFile&) = delete;
  ~SharedFile() { munmap(base_, size_); }

  // Makes the pages from the offset `reserved` up to `end` exist, and moves that on. A kernel older than 5.14 cannot,
  // and makes each as it is touched.
  void reserve(size_t& reserved, const char* end) {
    constexpr int kPopulateWrite = 23;
    if (end <= base_ + reserved) return;
    const size_t page = getpagesize(), wanted = (end - base_ + page - 1) / page * page;
    if (madvise(base_ + reserved, wanted - reserved, kPopulateWrite) && errno != EINVAL) throw std::bad_alloc();
    reserved = wanted;
  }

  std::span<char> outboxes() const { return {base_, spare()}; }
  char* spare() const { return base_ + notice_at_ - kLargestLoan; }
  Notice& notice() const { return *reinterpret_cast<Notice*>(base_ + notice_at_); }
  CellQueue& queue(size_t slot) const { return reinterpret_cast<CellQueue*>(&notice() + 1)[slot]; }

 private:
  static size_t notice_at(Purpose purpose, size_t slots) {
    return kOutboxBytes[purpose] * (purpose == kMail ? slots : 1) + kLargestLoan;
  }
  static size_t size_for(Purpose purpose, size_t slots) {
    return notice_at(purpose, slots) + sizeof(Notice) + slots * sizeof(CellQueue);
  }

  const size_t notice_at_, size_;
  char* base_;
};

}  // namespace aiocoll
