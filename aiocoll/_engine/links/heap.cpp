#include "links/heap.h"

#include <pthread.h>

#include <algorithm>
#include <cstdio>

#include "base/memory_file.h"

namespace aiocoll {
namespace {

constexpr size_t kMostArrays = 16384;  // a quarter of the mappings that Linux lets a process have

void punch_hole(const Fd& file, uint64_t offset, uint64_t size) {
  fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

}  // namespace

Heap& Heap::get() {
  static Heap& heap = *new Heap;
  return heap;
}

Heap::Heap() {
  pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); }, [] { get().disown(); });
}

// In a forked child, whose writes must not reach the parent.
void Heap::disown() {
  for (const auto& [data, extent] : std::exchange(extents_, {})) {
    constexpr int kFlags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(data, extent.size, PROT_READ | PROT_WRITE, kFlags, file_->get(), extent.offset) == MAP_FAILED) {
      mprotect(data, extent.size, PROT_READ);
    }
  }
  file_.reset();
  gaps_.clear();
  end_ = 0;
  mutex_.unlock();
}

// The pages are made at once: where memory is short, touching one that is not there raises SIGBUS.
char* Heap::allocate(size_t size) try {
  if (size / getpagesize() >= static_cast<size_t>(sysconf(_SC_PHYS_PAGES))) return nullptr;
  std::unique_lock lock(mutex_);
  if (extents_.size() >= kMostArrays) return nullptr;
  if (!file_) file_ = std::make_shared<const Fd>(nameless_file("aiocoll-arrays"));
  const Extent extent{take_room(round_up_to_page(size)), round_up_to_page(size)};
  lock.unlock();
  const bool made = !make_pages(*file_, extent.offset, extent.size);
  void* data = made ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_->get(), extent.offset) : MAP_FAILED;
  if (data == MAP_FAILED) {
    give_room(extent);
    return nullptr;
  }
  lock.lock();
  return extents_.emplace(static_cast<char*>(data), extent).first->first;
} catch (const std::exception&) {
  return nullptr;
}

void Heap::free(char* data, size_t size) {
  const std::vector<Extent> extents = unlist(data, round_up_to_page(size));
  munmap(data, size);
  for (const Extent& extent : extents) give_room(extent);
}

std::optional<uint64_t> Heap::find(const char* data, size_t size) {
  std::lock_guard lock(mutex_);
  const auto after = extents_.upper_bound(data);
  if (after == extents_.begin()) return {};
  const auto& [start, extent] = *std::prev(after);
  if (data + size > start + extent.size) return {};
  return extent.offset + (data - start);
}

std::shared_ptr<const Fd> Heap::file() {
  std::lock_guard lock(mutex_);
  return file_;
}

void Heap::withdraw(char* data, size_t size) {
  char* start = data - reinterpret_cast<uintptr_t>(data) % getpagesize();
  size = round_up_to_page(data + size - start);
  if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
    return std::perror("aiocoll: a peer may still write to the array of a call that has failed: mmap");
  }
  for (const Extent& extent : unlist(start, size)) punch_hole(*file_, extent.offset, extent.size);
}

// The first gap that fits. The file so stays small, and with it what the peers map.
uint64_t Heap::take_room(uint64_t size) {
  const auto gap = std::ranges::find_if(gaps_, [&](const auto& each) { return each.second >= size; });
  if (gap == gaps_.end()) return std::exchange(end_, end_ + size);
  const auto [offset, room] = *gap;
  gaps_.erase(gap);
  if (room > size) gaps_.emplace(offset + size, room - size);
  return offset;
}

void Heap::give_room(Extent extent) {
  auto [offset, size] = extent;
  punch_hole(*file_, offset, size);
  std::lock_guard lock(mutex_);
  if (const auto next = gaps_.extract(offset + size)) size += next.mapped();
  if (auto before = gaps_.lower_bound(offset);
      before != gaps_.begin() && (--before)->first + before->second == offset) {
    offset = before->first;
    size += gaps_.extract(before).mapped();
  }
  offset + size == end_ ? void(end_ = offset) : void(gaps_.emplace(offset, size));
}

// Forgets whatever is mapped in these pages, and says where in the file that is.
std::vector<Heap::Extent> Heap::unlist(char* data, size_t size) {
  std::lock_guard lock(mutex_);
  for (char* cut : {data, data + size}) {
    auto at = extents_.lower_bound(cut);
    if (at == extents_.begin()) continue;
    auto& [start, extent] = *--at;
    const uint64_t kept = cut - start;
    if (kept < extent.size)
      extents_.emplace(cut, Extent{extent.offset + kept, std::exchange(extent.size, kept) - kept});
  }
  std::vector<Extent> found;
  for (auto at = extents_.lower_bound(data); at != extents_.end() && at->first < data + size; at = extents_.erase(at)) {
    found.push_back(at->second);
  }
  return found;
}

PeerHeap::~PeerHeap() {
  if (base_) munmap(base_, size_);
}

char* PeerHeap::at(uint64_t offset, size_t size) {
  if (offset <= size_ && size <= size_ - offset) return base_ + offset;
  const size_t whole = size_of(file_);
  if (offset > whole || size > whole - offset) throw ProtocolError("a cell points outside its sender's arrays");
  // Moving a mapping keeps its page tables, which take longer to fill than an array takes to reduce.
  void* base = base_ ? mremap(base_, size_, whole, MREMAP_MAYMOVE) : map_shared(file_, whole);
  checked(base == MAP_FAILED ? -1 : 0, "cannot map shared memory");
  base_ = static_cast<char*>(base);
  size_ = whole;
  return base_ + offset;
}

}  // namespace aiocoll
