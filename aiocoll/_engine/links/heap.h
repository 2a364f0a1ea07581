// The memory of `group.empty`: one file for each process, which the other ranks on its host map in order to read and
// write arrays where they lie. shm_link.h says when they may.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/base.h"

namespace aiocoll {

// This process's heap. It is safe from any thread, and is never destroyed. A forked child gets private copies of the
// arrays, since the kernel does not copy shared pages on write.
class Heap {
 public:
  static Heap& get();

  // Whole pages, in a mapping of their own. Null if they cannot be had.
  char* allocate(size_t size);
  void free(char* data, size_t size);

  // Where in the file these bytes lie, if they all do.
  std::optional<uint64_t> find(const char* data, size_t size);
  std::shared_ptr<const Fd> file();

  // Puts blank, private pages in place of all that hold these bytes. Their part of the file is never used again, so a
  // peer that still writes there harms nothing.
  void withdraw(char* data, size_t size);
  // Keeps the file from ever shrinking below its present size. A peer may still be reading a loan that was recalled,
  // and would die of SIGBUS if that lay beyond the file's end.
  void pin_size();

 private:
  struct Extent {
    uint64_t offset, size;
  };
  Heap();
  uint64_t take_room(uint64_t size);
  void give_room(Extent extent);
  std::vector<Extent> unlist(char* data, size_t size);
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

  std::mutex mutex_;
  std::shared_ptr<const Fd> file_;
  std::map<char*, Extent, std::less<>> extents_;  // by address
  std::map<uint64_t, uint64_t> gaps_;             // their sizes, by offset
  uint64_t end_ = 0;                              // of what is in use
  uint64_t least_size_ = 0;                       // of the file
};

// A peer's heap. Only the windows of it that have been needed are mapped.
class PeerHeap {
 public:
  explicit PeerHeap(Fd file) : file_(std::move(file)) {}
  PeerHeap(const PeerHeap&) = delete;
  ~PeerHeap();

  // The address of a segment. Addresses that it gave before may move, unless it has been asked for this one already.
  char* at(uint64_t offset, size_t size);

 private:
  const Fd file_;
  std::vector<std::span<char>> windows_;  // by offset; empty until mapped
};

}  // namespace aiocoll
