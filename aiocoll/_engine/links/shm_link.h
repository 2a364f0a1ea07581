// Messages through shared memory. Each rank owns a file in which it publishes: a segment is written once to the outbox,
// and a cell that points to it goes to the queue of every reader. Readers write back only how many cells they used.
//
// A large segment that is only copied can instead be lent: the cell holds its address in the sender, and the reader
// fetches it with one copy rather than two. That needs the kernel's permission, so each reader tries it out first.
// If a fetch is refused all the same, the sender copies that segment to a spare place, and lends to that reader no
// more.
#pragma once

#include <atomic>
#include <deque>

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

// One rank's file, mapped.
class SharedFile {
 public:
  static size_t size_for(size_t slots);
  // An empty file with no name. Not left to Python, which lacks the call if it was built against an old glibc.
  static int create();
  SharedFile(int file, size_t slots);
  SharedFile(const SharedFile&) = delete;
  ~SharedFile();

  char* outbox(Purpose purpose) const;
  char* spare() const;
  CellQueue& queue(Purpose purpose, size_t slot) const;
  Notice& notice(Purpose purpose) const;

 private:
  char* base_;
  size_t size_;
};

// A rank on this host: its file, and its slot, which numbers the queues that others write for it.
struct ShmPeer {
  std::shared_ptr<SharedFile> file;
  size_t slot;
  pid_t pid;
};

Transports open_shm(const ShmPeer& own, const std::map<int, ShmPeer>& peers);

class ShmTransport;

// This rank's ends of the queues to and from one peer.
class ShmLink final : public Link {
 public:
  ShmLink(ShmTransport& transport, Purpose purpose, const ShmPeer& own, int rank, const ShmPeer& peer);

  bool send(const Header& header, const Region& region, bool steady) override;
  const Header* peek(size_t) override;
  const char* payload() override;
  bool receive(const Region& region) override;
  void release() override;
  void forget() override { forgotten_ = true; }

 private:
  friend class ShmTransport;
  void wake_if_asleep();
  bool has_unread() { return !has_used(written_); }
  bool has_used(int64_t count);
  bool fetch(uintptr_t from, char* to, size_t size) const;

  ShmTransport& transport_;
  const int rank_;
  const std::shared_ptr<SharedFile> file_;
  CellQueue &outgoing_, &incoming_;
  const std::span<const char> peer_outbox_;
  const char* const peer_spare_;
  Notice& notice_;
  const pid_t pid_;
  Bytes staging_;
  int64_t written_ = 0, known_used_ = 0;  // wider than stamps, since a lease can outlive 2^32 small messages
  uint32_t read_ = 0;
  bool forgotten_ = false, tried_fetching_ = false;
};

// Hands out this rank's outbox in order, and takes it back as readers finish.
class ShmTransport final : public Transport {
 public:
  ShmTransport(Purpose purpose, const ShmPeer& own, const std::map<int, ShmPeer>& peers);
  bool publish(std::span<ShmLink* const> readers, const Header& header, const Region& region, bool lend);

  bool multicast(std::span<const int> peers, const Header& header, const Region& region) override;
  void add_blockers(const Wait& wait, std::vector<int>& peers) override;
  void set_asleep(bool asleep) override;
  bool loans_returned(std::vector<Wait>& waits) override;
  void make_loans_good() override;
  void recall_loans() override;

 private:
  struct Lease {
    uint64_t start;
    ShmLink* reader;
    int64_t count;
  };
  void fill(char* slot, const Region& region);
  void make_good(ShmLink& reader);

  const std::shared_ptr<SharedFile> file_;
  Notice& notice_;
  char *const data_, *const spare_;
  const size_t capacity_;
  uint64_t head_ = 0;
  struct Timing {
    Seconds cost[2] = {1e-9, 1e-9};  // of a byte, written to the cache or streamed
    uint64_t filled = 0;
  } timings_[2];  // for contiguous segments, and for scattered ones
  std::deque<Lease> leases_;
  Lease spare_lease_{};
  std::vector<ShmLink*> readers_, borrowers_;
  bool marked_asleep_ = false;
};

}  // namespace aiocoll
