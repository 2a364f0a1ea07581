#include "links/shm_link.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "base/copy_race.h"
#include "links/heap.h"

namespace aiocoll {
namespace {

constexpr uint8_t kHeapStrand = 1;
constexpr size_t kLine = 64;
constexpr size_t kReadAhead = 512;       // of a segment that has come; the processor's own prefetcher does the rest
constexpr size_t kWriteAhead = 8 << 10;  // of the outbox, after segments up to this size

void prefetch_to_write(const char* line) {
#if defined(__x86_64__)
  asm volatile("prefetchw %0" : : "m"(*line));  // the builtin only reads, unless all the code may assume this one
#else
  __builtin_prefetch(line, 1);
#endif
}

// A segment that has been sent to be reduced, and whose result has yet to come.
struct Return {
  uint64_t start;    // in the outbox
  const char* slot;  // if the reader may write the result there, so that it must stay until take_back()
};

// This rank's ends of the queues to and from one peer.
class ShmLink final : public Link {
 public:
  ShmLink(Transport& transport, int rank) : transport_(transport), rank_(rank) {}

  void open() override;
  void attach(LinkHandoff handoff) override;
  bool send(const Header& header, const Region& region, const SendOptions& options) override;

  const Header* peek(size_t) override {
    if (!incoming_) return nullptr;
    const Cell& cell = incoming_->cells[read_ % kCells];
    return cell.stamp.load() == read_ + 1 ? &cell.header : nullptr;
  }

  const char* payload() override {
    const Cell& cell = incoming_->cells[read_ % kCells];
    if (cell.header.size <= sizeof cell.small) return cell.small;
    if (cell.offset == kLent) {
      if (notice_->recalled.load()) return nullptr;
      if (cell.places.write_back != kNowhere) in_heap(cell.places.write_back, cell);  // now, since that may move it
      return in_heap(cell.places.loan, cell);
    }
    if (size_t{cell.offset} + cell.header.size > file_->outboxes().size())
      throw ProtocolError("a cell points outside its outbox");
    const char* bytes = file_->outboxes().data() + cell.offset;
    // A reduce asks for all its inputs before it reads any, so their cache misses can overlap.
    if (!std::exchange(prefetched_, true)) {
      for (size_t at = 0; at < std::min<size_t>(cell.header.size, kReadAhead); at += kLine)
        __builtin_prefetch(bytes + at, 0, 2);
    }
    return bytes;
  }

  bool receive(const Region& region) override {
    if (const char* bytes = payload()) region.write(bytes);
    return intact();
  }

  char* write_back() override {
    const Cell& cell = incoming_->cells[read_ % kCells];
    if (cell.header.size <= sizeof cell.small || cell.places.write_back == kNowhere) return nullptr;
    if (cell.places.write_back == kInSlot) return cell.offset == kLent ? nullptr : const_cast<char*>(payload());
    char* place = in_heap(cell.places.write_back, cell);
    incoming_->writing.store(read_ % kCells + 1);
    return notice_->recalled.load() ? nullptr : place;
  }

  void take_back(const Region* into) override {
    if (returns_.empty()) throw ProtocolError("a result came for no segment");
    if (into && returns_.front().slot) into->write(returns_.front().slot);
    returns_.erase(returns_.begin());
  }

  // The sender recalls before its caller may touch the array, so bytes read before that are the right ones. The fence
  // keeps the reading before the check: outside x86, even a sequentially consistent load may overtake plain ones.
  bool intact() override {
    const Cell& cell = incoming_->cells[read_ % kCells];
    if (cell.offset != kLent) return true;
    std::atomic_thread_fence(std::memory_order_acquire);
    return !notice_->recalled.load();
  }

  void release() override {
    incoming_->writing.store(0, std::memory_order_release);
    incoming_->used.store(++read_, std::memory_order_release);
    prefetched_ = false;
    note_news();
  }

  bool failed() const override { return false; }
  bool mid_message() const override { return false; }
  void watch(const Wait&, std::vector<pollfd>&) const override {}
  void forget() override { forgotten_ = true; }

 private:
  friend class ShmTransport;
  void note_news();
  void wake_if_asleep() {
    if (!notice_ || (notice_->asleep.load() && notice_->asleep.exchange(0))) transport_.signals().wake(rank_);
  }

  char* in_heap(uint64_t offset, const Cell& cell) {
    if (!heap_) throw ProtocolError("a cell points into a heap that has not come");
    return heap_->at(offset, cell.header.size);
  }

  // Whether the peer has this process's heap. The first time of asking sends it.
  bool maps_heap() {
    if (!std::exchange(sent_heap_, true)) transport_.signals().introduce(rank_, kHeapStrand, Heap::get().file());
    return outgoing_->maps.load();
  }

  bool has_unread() { return !has_used(written_); }
  bool has_used(int64_t count) {
    if (forgotten_ || known_used_ >= count) return true;
    // The reader's cache line, so looked at only when it matters.
    known_used_ += outgoing_->used.load() - static_cast<uint32_t>(known_used_);
    return known_used_ >= count;
  }

  Transport& transport_;
  const int rank_;
  std::optional<SharedFile> file_;  // the peer's, once it has come, with the next two
  CellQueue* incoming_ = nullptr;
  Notice* notice_ = nullptr;
  CellQueue* outgoing_ = nullptr;  // in this rank's, once that is made
  std::optional<PeerHeap> heap_;
  std::vector<Return> returns_;           // oldest first
  std::vector<Region> write_backs_;       // by cell, once any has been offered
  int64_t written_ = 0, known_used_ = 0;  // wider than stamps, since a lease can outlive 2^32 small messages
  uint32_t read_ = 0;
  bool forgotten_ = false, sent_heap_ = false, has_news_ = false, prefetched_ = false;
};

// Hands out each of this rank's outboxes in order, and takes it back as readers finish.
class ShmTransport final : public Transport {
 public:
  ShmTransport(Purpose purpose, int rank, const std::vector<int>& peers)
      : purpose_(purpose), rank_(rank), capacity_(kOutboxBytes[purpose]) {
    for (int peer : peers) links_[peer] = std::make_unique<ShmLink>(*this, peer);
  }

  // A file has a slot for each of the other ranks, in their order.
  void open() {
    if (file_) return;
    const auto file = std::make_shared<const Fd>(SharedFile::create(purpose_, links_.size()));
    file_.emplace(*file, purpose_, links_.size());
    size_t slot = 0;
    for (const auto& [peer, link] : links_) {
      (static_cast<ShmLink&>(*link).outgoing_ = &file_->queue(slot++))->reader = peer;
    }
    for (const auto& [peer, link] : links_) signals().introduce(peer, 0, file);
  }

  void attach(ShmLink& link, const Fd& file) {
    if (!file || link.file_) throw ProtocolError("a shared file is missing, or came twice");
    open();
    const size_t below = std::distance(links_.begin(), links_.lower_bound(rank_));
    link.notice_ = &link.file_.emplace(file, purpose_, links_.size()).notice();
    link.incoming_ = &link.file_->queue(below - (link.rank_ < rank_));
    if (link.incoming_->reader != rank_) throw ProtocolError("the ranks differ on who shares memory");
  }

  bool publish(std::span<ShmLink* const> readers, const Header& header, const Region& region,
               const SendOptions& options) {
    for (ShmLink* reader : readers) {
      if (!reader->has_used(reader->written_ + 1 - kCells)) return false;
    }
    const bool small = region.size <= sizeof Cell::small;
    Cell::Places places = places_in_heap(readers, region, options);
    const bool lend = places.loan != kNowhere;
    Outbox* outbox = small || lend ? nullptr : &outbox_for(*readers[0]);
    uint64_t start = 0;
    if (outbox) {
      auto& [base, reserved, head, leases] = *outbox;
      const size_t size = (region.size + kLine - 1) / kLine * kLine;
      if (size > capacity_) throw std::length_error("a segment does not fit the outbox");
      // For one reader, large segments go back to the start as soon as they can, so that the few in flight stay in the
      // caches. With more, the quickest would free the start, and the next segment would then wait for the slowest.
      const bool hurries = size >= kSmallestLoan && (purpose_ == kMail || links_.size() == 1);
      const uint64_t next_lap = (head + capacity_ - 1) / capacity_ * capacity_;
      const bool wraps = head + size > next_lap || (hurries && is_free(*outbox, next_lap, size));
      if (!is_free(*outbox, start = wraps ? next_lap : head, size)) return false;
      // With more readers, one copy of a result serves them all.
      if (places.write_back == kNowhere && options.write_back.size >= kSmallestLoan && links_.size() == 1)
        places.write_back = kInSlot;
      char* slot = file_->outboxes().data() + base + start % capacity_;
      file_->reserve(reserved, slot + size);
      races_[!region.data].run(region.size, [&](bool streaming) { region.read(slot, streaming); });
      head = start + size;
      if (purpose_ != kMail && size <= kWriteAhead) lately_written_ += size;
    }
    for (ShmLink* reader : readers) {
      Cell& cell = reader->outgoing_->cells[reader->written_++ % kCells];
      cell.offset = outbox ? outbox->base + start % capacity_ : lend ? kLent : 0;
      cell.header = header;
      small ? region.read(cell.small) : void(cell.places = places);
      if (outbox) outbox->leases.push_back({start, reader, reader->written_});
      if (options.write_back.memory) {
        reader->returns_.push_back(
            {start, places.write_back == kInSlot ? file_->outboxes().data() + cell.offset : nullptr});
      }
      if (places.write_back < kInSlot) {
        reader->write_backs_.resize(kCells);
        reader->write_backs_[(reader->written_ - 1) % kCells] = options.write_back;
      }
      cell.stamp.store(reader->written_, std::memory_order_release);
      note_news(*reader);
      if (lend && std::ranges::find(borrowers_, reader) == borrowers_.end()) borrowers_.push_back(reader);
    }
    return true;
  }

  void note_news(ShmLink& link) {
    if (!std::exchange(link.has_news_, true)) with_news_.push_back(&link);
  }

  // The fence pairs with a sleeper's flag and its last look, so it either sees the news or is seen to sleep. It waits
  // for the stores to reach the peer, and so is put off until this rank has read what it could.
  void flush() override {
    if (with_news_.empty()) return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (; !with_news_.empty(); with_news_.pop_back()) {
      with_news_.back()->has_news_ = false;
      with_news_.back()->wake_if_asleep();
    }
    if (lately_written_) claim_ahead(std::min(std::exchange(lately_written_, 0), kWriteAhead));
  }

  // One copy into the outbox serves them all.
  bool multicast(std::span<const int> peers, const Header& header, const Region& region,
                 const SendOptions& options) override {
    readers_.clear();
    for (int peer : peers) readers_.push_back(static_cast<ShmLink*>(links_.at(peer).get()));
    return publish(readers_, header, region, options);
  }

  // A full outbox that is shared is the doing of any reader that is behind.
  void add_blockers(const Wait& wait, std::vector<int>& peers) override {
    if (!wait.to_send || purpose_ == kMail) return peers.push_back(wait.peer);
    for (const auto& [peer, link] : links_) {
      if (static_cast<ShmLink&>(*link).has_unread()) peers.push_back(peer);
    }
  }

  void set_asleep(bool asleep) override {
    if (file_ && (asleep || marked_asleep_)) file_->notice().asleep = asleep;
    marked_asleep_ = asleep;
  }

  bool loans_returned(std::vector<Wait>& waits) override {
    std::erase_if(borrowers_, [](ShmLink* reader) { return !reader->has_unread(); });
    for (ShmLink* reader : borrowers_) waits.push_back({reader->rank_, true});
    return borrowers_.empty();
  }

  bool has_loans() const override {
    return !borrowers_.empty() || std::ranges::any_of(links_, [](const auto& each) {
      const auto& link = static_cast<const ShmLink&>(*each.second);
      return !link.returns_.empty() && !link.write_backs_.empty();
    });
  }

  void recall_loans() override {
    if (!file_) return;
    if (!borrowers_.empty()) Heap::get().pin_size();
    file_->notice().recalled = true;
    // Pairs with the fence in ShmLink::intact: whoever sees a later write to a lent array also sees the recall.
    std::atomic_thread_fence(std::memory_order_release);
    for (const auto& [peer, link] : links_) {
      ShmLink& reader = static_cast<ShmLink&>(*link);
      const std::vector<Region> offered = std::exchange(reader.write_backs_, {});
      const uint32_t cell = reader.outgoing_->writing.load() - 1;
      if (cell < offered.size()) Heap::get().withdraw(offered[cell].data, offered[cell].size);
    }
  }

 private:
  struct Lease {
    uint64_t start;
    ShmLink* reader;
    int64_t count;
  };
  struct Outbox {
    size_t base, reserved;  // offsets in the file
    uint64_t head = 0;
    std::deque<Lease> leases;
  };

  static Cell::Places places_in_heap(std::span<ShmLink* const> readers, const Region& region,
                                     const SendOptions& options) {
    if (region.size < kSmallestLoan) return {kNowhere, kNowhere};
    const auto place_of = [&](const char* data) {
      const std::optional<uint64_t> offset = Heap::get().find(data, region.size);
      return offset && std::ranges::count_if(readers, &ShmLink::maps_heap) == std::ssize(readers) ? *offset : kNowhere;
    };
    // Pages are withdrawn whole, and must take nothing else along.
    const Region& back = options.write_back;
    return {options.steady && region.data ? place_of(region.data) : kNowhere,
            back.data && back.memory->owns_pages(back.offset, back.size) ? place_of(back.data) : kNowhere};
  }

  // The next slots are in the caches of their last readers. Taking them back now, while this rank waits for its peers,
  // spares its next call the wait.
  void claim_ahead(size_t size) {
    const size_t start = outboxes_[0].head % capacity_;
    for (size_t at = start; at < std::min(start + size, capacity_); at += kLine)
      prefetch_to_write(file_->outboxes().data() + at);
  }

  // Takes back the slots that a segment there would cover, and says whether it could take them all.
  bool is_free(Outbox& outbox, uint64_t start, size_t size) {
    for (auto& leases = outbox.leases; !leases.empty() && start + size > leases.front().start + capacity_;
         leases.pop_front()) {
      const auto& [held, reader, count] = leases.front();
      if (std::ranges::any_of(reader->returns_, [&](const Return& each) { return each.slot && each.start == held; }))
        return false;
      if (!reader->has_used(count)) return false;
    }
    return true;
  }

  // Readers share one, but mail takes one for each that is behind, so that a frozen reader holds up no other.
  Outbox& outbox_for(ShmLink& reader) {
    const auto is_own = [&](const Outbox& each) {
      return purpose_ != kMail || (!each.leases.empty() && each.leases.back().reader == &reader);
    };
    if (const auto own = std::ranges::find_if(outboxes_, is_own); own != outboxes_.end()) return *own;
    for (Outbox& each : outboxes_) {
      if (!each.leases.empty() && !each.leases.back().reader->has_used(each.leases.back().count)) continue;
      each.leases.clear();
      each.head = 0;
      return each;
    }
    const size_t base = outboxes_.size() * capacity_;
    return outboxes_.emplace_back(Outbox{base, base});
  }

  const Purpose purpose_;
  const int rank_;
  std::optional<SharedFile> file_;
  const size_t capacity_;
  // If the reader shares a cache with this core, a segment is best left there. If it does not, as across the chiplets
  // of one processor, every line must first be taken back from the reader, and streaming is twice as fast.
  CopyRace races_[2] = {CopyRace(1.5), CopyRace(1.5)};  // for contiguous segments, and for scattered ones
  std::vector<Outbox> outboxes_;
  std::vector<ShmLink*> readers_, borrowers_, with_news_;
  size_t lately_written_ = 0;  // in small segments, since the last flush
  bool marked_asleep_ = false;
};

void ShmLink::note_news() { static_cast<ShmTransport&>(transport_).note_news(*this); }
void ShmLink::open() { static_cast<ShmTransport&>(transport_).open(); }
void ShmLink::attach(LinkHandoff handoff) {
  if (handoff.strand != kHeapStrand) return static_cast<ShmTransport&>(transport_).attach(*this, handoff.file);
  if (!handoff.file || !incoming_ || heap_) throw ProtocolError("a heap is missing, or came out of turn");
  heap_.emplace(std::move(handoff.file));
  incoming_->maps = true;
}

bool ShmLink::send(const Header& header, const Region& region, const SendOptions& options) {
  return static_cast<ShmTransport&>(transport_).publish(std::array{this}, header, region, options);
}

}  // namespace

Transports shm_links(int rank, const std::vector<int>& peers) {
  Transports transports{"shm"};
  for (int purpose = 0; purpose < kPurposes && !peers.empty(); ++purpose)
    transports.by_purpose[purpose] = std::make_unique<ShmTransport>(static_cast<Purpose>(purpose), rank, peers);
  return transports;
}

}  // namespace aiocoll
