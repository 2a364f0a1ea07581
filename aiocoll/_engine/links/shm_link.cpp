#include "links/shm_link.h"

#include <sys/uio.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "kernels/kernels.h"

namespace aiocoll {
namespace {

bool fetch(pid_t pid, uintptr_t from, char* to, size_t size) {
  const iovec local{to, size}, remote{reinterpret_cast<void*>(from), size};
  return process_vm_readv(pid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(size);
}

// This rank's ends of the queues to and from one peer.
class ShmLink final : public Link {
 public:
  ShmLink(Transport& transport, Purpose purpose, const ShmPeer& own, int rank, const ShmPeer& peer)
      : transport_(transport),
        rank_(rank),
        file_(peer.file),
        outgoing_(own.file->queue(purpose, peer.slot)),
        incoming_(file_->queue(purpose, own.slot)),
        peer_outbox_(file_->outbox(purpose), kOutboxBytes[purpose]),
        peer_spare_(file_->spare()),
        notice_(file_->notice(purpose)),
        pid_(peer.pid) {}

  bool send(const Header& header, const Region& region, bool steady) override;

  // Stamps, counts and sleep flags are sequentially consistent: a sleeper either sees the news or is seen to sleep.
  const Header* peek(size_t) override {
    const Cell& cell = incoming_.cells[read_ % kCells];
    return cell.stamp.load() == read_ + 1 ? &cell.header : nullptr;
  }

  const char* payload() override {
    const Cell& cell = incoming_.cells[read_ % kCells];
    if (cell.header.size <= sizeof cell.small) return cell.small;
    if (size_t{cell.offset} + cell.header.size > peer_outbox_.size())
      throw ProtocolError("a cell points outside its outbox");
    return peer_outbox_.data() + cell.offset;
  }

  bool receive(const Region& region) override {
    const Cell& cell = incoming_.cells[read_ % kCells];
    if (cell.offset != kLent) {
      if (region.size >= kSmallestLoan && !std::exchange(tried_fetching_, true)) {
        uintptr_t address = notice_.address.load(), found = 0;
        incoming_.borrows = fetch(pid_, address, reinterpret_cast<char*>(&found), sizeof found) && found == address;
      }
      region.write(payload());
      return true;
    }
    if (region.size > kLargestLoan) throw ProtocolError("a loan is too large");
    if (!incoming_.borrows.load()) {
      if (incoming_.spared.load() != read_ + 1) {
        incoming_.refused = read_ + 1;
        wake_if_asleep();  // to copy what could not be fetched
        return false;
      }
      region.write(peer_spare_);
      return true;
    }
    uintptr_t address;
    std::memcpy(&address, cell.small, sizeof address);
    char* to = region.data ? region.data : staging_.at_least(region.size);
    // The sender recalls before its caller may touch the array, so bytes fetched before that are the right ones. The
    // fence keeps the fetch before the check: outside x86, even a sequentially consistent load may overtake plain ones.
    const bool fetched = fetch(pid_, address, to, region.size);
    std::atomic_thread_fence(std::memory_order_acquire);
    if (!fetched || notice_.recalled.load()) {
      incoming_.borrows = false;
      return receive(region);
    }
    region.write(to);
    return true;
  }

  void release() override {
    incoming_.used.store(++read_);
    wake_if_asleep();
  }

  bool failed() const override { return false; }
  bool mid_message() const override { return false; }
  void watch(const Wait&, std::vector<pollfd>&) const override {}
  void forget() override { forgotten_ = true; }

 private:
  friend class ShmTransport;
  void wake_if_asleep() {
    if (notice_.asleep.load() && notice_.asleep.exchange(0)) transport_.wake(rank_);
  }

  bool has_unread() { return !has_used(written_); }
  bool has_used(int64_t count) {
    if (forgotten_ || known_used_ >= count) return true;
    // The reader's cache line, so looked at only when it matters.
    known_used_ += outgoing_.used.load() - static_cast<uint32_t>(known_used_);
    return known_used_ >= count;
  }

  Transport& transport_;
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
  ShmTransport(Purpose purpose, const ShmPeer& own, const std::map<int, ShmPeer>& peers)
      : file_(own.file),
        notice_(file_->notice(purpose)),
        data_(file_->outbox(purpose)),
        spare_(file_->spare()),
        capacity_(kOutboxBytes[purpose]) {
    for (const auto& [rank, peer] : peers) links_[rank] = std::make_unique<ShmLink>(*this, purpose, own, rank, peer);
    notice_.address = reinterpret_cast<uintptr_t>(&notice_.address);
  }

  bool publish(std::span<ShmLink* const> readers, const Header& header, const Region& region, bool lend) {
    for (ShmLink* reader : readers) {
      if (!reader->has_used(reader->written_ + 1 - kCells)) return false;
    }
    const bool small = region.size <= sizeof Cell::small;
    uint64_t start = head_;
    if (!small && !lend) {
      const size_t size = (region.size + 63) & ~size_t{63};
      if (size > capacity_) throw std::length_error("a segment does not fit the outbox");
      if (start % capacity_ + size > capacity_) start += capacity_ - start % capacity_;
      for (; !leases_.empty() && start + size > leases_.front().start + capacity_; leases_.pop_front()) {
        if (!leases_.front().reader->has_used(leases_.front().count)) return false;
      }
      fill(data_ + start % capacity_, region);
      head_ = start + size;
    }
    for (ShmLink* reader : readers) {
      Cell& cell = reader->outgoing_.cells[reader->written_++ % kCells];
      cell.offset = lend ? kLent : start % capacity_;
      cell.header = header;
      if (lend) {
        std::memcpy(cell.small, &region.data, sizeof region.data);
      } else if (small) {
        region.read(cell.small);
      } else {
        leases_.push_back({start, reader, reader->written_});
      }
      cell.stamp.store(reader->written_);
    }
    if (lend && std::ranges::find(borrowers_, readers[0]) == borrowers_.end()) borrowers_.push_back(readers[0]);
    for (ShmLink* reader : readers) reader->wake_if_asleep();
    return true;
  }

  // One copy into the outbox serves them all.
  bool multicast(std::span<const int> peers, const Header& header, const Region& region) override {
    readers_.clear();
    for (int peer : peers) readers_.push_back(static_cast<ShmLink*>(links_.at(peer).get()));
    return publish(readers_, header, region, false);
  }

  // A full outbox is the doing of any reader that is behind.
  void add_blockers(const Wait& wait, std::vector<int>& peers) override {
    if (!wait.to_send) return peers.push_back(wait.peer);
    for (const auto& [peer, link] : links_) {
      if (static_cast<ShmLink&>(*link).has_unread()) peers.push_back(peer);
    }
  }

  void set_asleep(bool asleep) override {
    if (asleep || marked_asleep_) notice_.asleep = asleep;
    marked_asleep_ = asleep;
  }

  bool loans_returned(std::vector<Wait>& waits) override {
    std::erase_if(borrowers_, [](ShmLink* reader) { return !reader->has_unread(); });
    for (ShmLink* reader : borrowers_) waits.push_back({reader->rank_, true});
    return borrowers_.empty();
  }

  void copy_refused_loans() override {
    for (ShmLink* reader : borrowers_) copy_if_refused(*reader);
  }

  void recall_loans() override {
    if (borrowers_.empty()) return;
    notice_.recalled = true;
    // Pairs with the fence in ShmLink::receive: whoever sees a later write to a lent array also sees the recall.
    std::atomic_thread_fence(std::memory_order_release);
  }

 private:
  struct Lease {
    uint64_t start;
    ShmLink* reader;
    int64_t count;
  };
  // If the reader shares a cache with this core, a segment is best left there. If it does not, as across the chiplets
  // of one processor, every line must first be taken back from the reader, and writing straight to memory is twice as
  // fast. The scheduler can change which holds at any time, so both ways are timed as they are used.
  void fill(char* slot, const Region& region) {
    constexpr size_t kSmallestTimed = 16 << 10;
    constexpr size_t kTryOtherEvery[2] = {256, 32};  // a needless streamed write slows the reader too
    constexpr double kReadingPenalty = 1.5;          // the reader then has to go to memory
    constexpr double kFastestRise = 1.5;             // so that one interruption decides nothing
    if (region.size < kSmallestTimed) return region.read(slot);
    auto& [cost, filled] = timings_[!region.data];
    const bool better = cost[false] > kReadingPenalty * cost[true];
    const bool streaming = better != (++filled % kTryOtherEvery[better] == 0);
    const Seconds started = now();
    region.read(slot, streaming);
    cost[streaming] = std::min((now() - started) / region.size, kFastestRise * cost[streaming] + 1e-12);
  }

  void copy_if_refused(ShmLink& reader) {
    const uint32_t stamp = reader.outgoing_.refused.load();
    if (stamp == reader.outgoing_.spared.load()) return;
    if (spare_lease_.reader && !spare_lease_.reader->has_used(spare_lease_.count)) return;
    const Cell& cell = reader.outgoing_.cells[(stamp - 1) % kCells];
    const char* lent;
    std::memcpy(&lent, cell.small, sizeof lent);
    copy_bytes(spare_, lent, cell.header.size);
    spare_lease_ = {0, &reader, reader.written_ - (static_cast<uint32_t>(reader.written_) - stamp)};
    reader.outgoing_.spared = stamp;
    note_progress(cell.header.size);
    reader.wake_if_asleep();
  }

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

bool ShmLink::send(const Header& header, const Region& region, bool steady) {
  const bool lend =
      steady && region.data && region.size >= kSmallestLoan && region.size <= kLargestLoan && outgoing_.borrows.load();
  return static_cast<ShmTransport&>(transport_).publish(std::array{this}, header, region, lend);
}

}  // namespace

Transports open_shm(const ShmPeer& own, const std::map<int, ShmPeer>& peers) {
  if (peers.empty()) return {"shm"};
  return {
      "shm",
      {std::make_unique<ShmTransport>(kCollectives, own, peers), std::make_unique<ShmTransport>(kMail, own, peers)}};
}

}  // namespace aiocoll
