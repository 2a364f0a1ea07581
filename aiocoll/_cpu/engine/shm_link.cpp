#include "shm_link.h"

#include <sys/mman.h>
#include <sys/stat.h>

namespace aiocoll {
namespace {

// A file holds the outboxes, a line for each sleep flag, then the queues of each slot.
constexpr size_t kFlagsAt = kOutboxBytes[kCollectives] + kOutboxBytes[kMail], kFlagBytes = 128;
constexpr size_t kQueuesAt = kFlagsAt + kPurposes * kFlagBytes;

}  // namespace

size_t SharedFile::size_for(size_t slots) { return kQueuesAt + slots * kPurposes * sizeof(CellQueue); }

SharedFile::SharedFile(const Fd& file, size_t slots) : size_(size_for(slots)) {
  struct stat status;
  checked(fstat(file.get(), &status), "fstat");
  if (static_cast<size_t>(status.st_size) < size_) throw ProtocolError("a shared file is too small");
  void* base = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  checked(base == MAP_FAILED ? -1 : 0, "cannot map shared memory");
  base_ = static_cast<char*>(base);
  madvise(base_, size_, MADV_DONTFORK);
}

SharedFile::~SharedFile() { munmap(base_, size_); }

char* SharedFile::outbox(Purpose purpose) const { return base_ + (purpose == kMail ? kOutboxBytes[kCollectives] : 0); }

CellQueue& SharedFile::queue(Purpose purpose, size_t slot) const {
  return reinterpret_cast<CellQueue*>(base_ + kQueuesAt)[slot * kPurposes + purpose];
}

std::atomic<uint32_t>& SharedFile::asleep(Purpose purpose) const {
  return *reinterpret_cast<std::atomic<uint32_t>*>(base_ + kFlagsAt + purpose * kFlagBytes);
}

ShmLink::ShmLink(Purpose purpose, const SharedFile& own, size_t own_slot, const SharedFile& peer, size_t peer_slot)
    : outgoing_(own.queue(purpose, peer_slot)),
      incoming_(peer.queue(purpose, own_slot)),
      peer_outbox_(peer.outbox(purpose), kOutboxBytes[purpose]),
      asleep_(peer.asleep(purpose)) {}

// Stamps, counts and sleep flags are sequentially consistent: a sleeper either sees the news or is seen to sleep.
const Header* ShmLink::peek() {
  const Cell& cell = incoming_.cells[read_ % kCells];
  return cell.stamp.load() == read_ + 1 ? &cell.header : nullptr;
}

const char* ShmLink::payload() const {
  const Cell& cell = incoming_.cells[read_ % kCells];
  if (cell.header.size <= sizeof cell.small) return cell.small;
  if (size_t{cell.offset} + cell.header.size > peer_outbox_.size())
    throw ProtocolError("a cell points outside its outbox");
  return peer_outbox_.data() + cell.offset;
}

void ShmLink::release() { incoming_.used.store(++read_); }

bool ShmLink::has_used(uint32_t stamp) {
  const auto reached = [&] { return static_cast<int32_t>(known_used_ - stamp) >= 0; };
  if (forgotten_ || reached()) return true;
  known_used_ = outgoing_.used.load();  // the reader's cache line, so looked at only when it matters
  return reached();
}

bool Outbox::publish(std::span<ShmLink* const> readers, const Header& header, const Region& region) {
  for (ShmLink* reader : readers) {
    if (!reader->has_used(reader->written_ + 1 - kCells)) return false;
  }
  const bool small = region.size <= sizeof Cell::small;
  uint64_t start = head_;
  if (!small) {
    const size_t size = (region.size + 63) & ~size_t{63};
    if (size > capacity_) throw std::length_error("a segment does not fit the outbox");
    if (start % capacity_ + size > capacity_) start += capacity_ - start % capacity_;
    for (; !leases_.empty() && start + size > leases_.front().start + capacity_; leases_.pop_front()) {
      if (!leases_.front().reader->has_used(leases_.front().stamp)) return false;
    }
    region.read(data_ + start % capacity_);
    head_ = start + size;
  }
  for (ShmLink* reader : readers) {
    Cell& cell = reader->outgoing_.cells[reader->written_++ % kCells];
    cell.offset = start % capacity_;
    cell.header = header;
    if (small) {
      region.read(cell.small);
    } else {
      leases_.push_back({start, reader, reader->written_});
    }
    cell.stamp.store(reader->written_);
  }
  return true;
}

}  // namespace aiocoll
