#include "links/heap.h"

#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <cstdio>

#include "base/memory_file.h"
#include "links/message.h"

namespace aiocoll {
namespace {

constexpr size_t kMostArrays = 16384;  // a quarter of the mappings that Linux lets a process have
// A peer's heap is mapped in windows, each from its start as far as has been needed. A segment may overhang the end.
constexpr size_t kWindow = 64 << 20, kGrowth = 4 << 20;

// During a fork: the arrays' values, each at its offset in the file.
thread_local std::span<char> fork_snapshot;

char* map_private(void* address, size_t size, int flags) {
  void* data = mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  return data == MAP_FAILED ? nullptr : static_cast<char*>(data);
}

void read_at(const Fd& file, uint64_t offset, std::span<char> into) {
  while (!into.empty()) {
    const ssize_t got = pread(file.get(), into.data(), into.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return;  // another thread has freed the array
    offset += got;
    into = into.subspan(got);
  }
}

void punch_hole(const Fd& file, uint64_t offset, uint64_t size) {
  fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

}  // namespace

Heap& Heap::get() {
  static Heap& heap = *new Heap;
  return heap;
}

Heap::Heap() {
  pthread_atfork([] { get().before_fork(); }, [] { get().after_fork_in_parent(); },
                 [] { get().after_fork_in_child(); });
}

// Copies the arrays without the lock, for which the engine's thread would otherwise wait all that time.
void Heap::before_fork() {
  std::unique_lock lock(mutex_);
  const auto extents = extents_;
  const uint64_t size = extents.empty() ? 0 : end_;
  lock.unlock();
  if (char* copy = size ? map_private(nullptr, size, MAP_NORESERVE) : nullptr) {
    fork_snapshot = {copy, size};
    for (const auto& [data, extent] : extents) {
      read_at(*file_, extent.offset, fork_snapshot.subspan(extent.offset, extent.size));
    }
  }
  mutex_.lock();
}

void Heap::after_fork_in_parent() {
  mutex_.unlock();
  if (const auto copy = std::exchange(fork_snapshot, {}); !copy.empty()) munmap(copy.data(), copy.size());
}

// Moves each array's copy to its address. One without a copy becomes unreadable, rather than show the parent's values.
void Heap::after_fork_in_child() {
  const std::span<char> copy = std::exchange(fork_snapshot, {});
  for (const auto& [data, extent] : std::exchange(extents_, {})) {
    const auto [offset, size] = extent;
    const bool copied = offset + size <= copy.size();
    if (copied && mremap(&copy[offset], size, size, MREMAP_MAYMOVE | MREMAP_FIXED, data) != MAP_FAILED) continue;
    mprotect(data, size, PROT_NONE);
    std::fputs("aiocoll: an array of group.empty could not be copied, so this forked child cannot use it\n", stderr);
  }
  if (!copy.empty()) munmap(copy.data(), copy.size());
  file_.reset();
  gaps_.clear();
  end_ = least_size_ = 0;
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
  if (!map_private(start, size, MAP_FIXED)) {
    return std::perror("aiocoll: a peer may still write to the array of a call that has failed: mmap");
  }
  for (const Extent& extent : unlist(start, size)) punch_hole(*file_, extent.offset, extent.size);
}

void Heap::pin_size() {
  std::lock_guard lock(mutex_);
  least_size_ = std::max(least_size_, end_);
}

// Takes the first gap that fits, so that the file stays small.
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
  if (offset + size != end_) return void(gaps_.emplace(offset, size));
  end_ = offset;
  // Where holes cannot be punched, as under gVisor, only this gives the memory back.
  [[maybe_unused]] const int failed = ftruncate(file_->get(), std::max(end_, least_size_));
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
  for (std::span<char> window : windows_) {
    if (!window.empty()) munmap(window.data(), window.size());
  }
}

char* PeerHeap::at(uint64_t offset, size_t size) {
  const size_t number = offset / kWindow, within = offset % kWindow;
  if (number < windows_.size() && within + size <= windows_[number].size()) return &windows_[number][within];
  const size_t whole = size_of(file_), start = offset - within;
  if (size > kMaxSegment || offset > whole || size > whole - offset) {
    throw ProtocolError("a cell points outside its sender's arrays");
  }
  if (number >= windows_.size()) windows_.resize(number + 1);
  std::span<char>& window = windows_[number];
  const size_t length = std::min(whole - start, (within + size + kGrowth - 1) / kGrowth * kGrowth);
  // Moving a mapping keeps its page tables, which take longer to fill than an array takes to reduce.
  void* base =
      window.empty() ? map_shared(file_, length, start) : mremap(window.data(), window.size(), length, MREMAP_MAYMOVE);
  checked(base == MAP_FAILED ? -1 : 0, "cannot map shared memory");
  window = {static_cast<char*>(base), length};
  return &window[within];
}

}  // namespace aiocoll
