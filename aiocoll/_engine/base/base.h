// Time, descriptors, raw bytes and the lock that the rest of the engine shares.
#pragma once

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <utility>

namespace aiocoll {

using Seconds = double;
constexpr Seconds kNever = std::numeric_limits<Seconds>::infinity();

inline Seconds now() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// One step of a spin. After `grace` it offers the core to others: the peer may need this very core. It says
// whether it did, so that a caller can count from there: an answer that comes during the system call is seen late.
inline bool relax(Seconds waited, Seconds grace = 5e-6) {
  if (waited >= grace) {
    sched_yield();
    return true;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
  return false;
}

// A hash that is alike in every build.
inline uint64_t fnv1a(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

inline int checked(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

// A peer sent something that no build of this protocol sends.
struct ProtocolError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Fd {
 public:
  explicit Fd(int fd = -1) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) ::close(fd_);
  }
  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

inline Fd make_eventfd() { return Fd(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")); }

inline size_t round_up_to_page(size_t size) { return (size + getpagesize() - 1) / getpagesize() * getpagesize(); }

inline void advise_whole_pages(char* data, size_t size, int advice) {
  const uintptr_t page = getpagesize(), address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t start = (address + page - 1) / page * page, end = (address + size) / page * page;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, advice);
}

// Heap memory that is not zeroed, so that its pages cost nothing until they are written.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(size_t size) : Bytes(std::malloc(size), size) {}
  // Aligned, and if it is large in huge pages, as array libraries allocate.
  static Bytes for_arrays(size_t size) {
    void* data = nullptr;
    Bytes bytes(posix_memalign(&data, 64, size) ? nullptr : data, size);
    if (size >= 4 << 20) advise_whole_pages(bytes.data(), size, MADV_HUGEPAGE);
    return bytes;
  }
  Bytes(Bytes&& other) noexcept : data_(std::move(other.data_)), size_(std::exchange(other.size_, 0)) {}
  Bytes& operator=(Bytes&& other) noexcept {
    data_ = std::move(other.data_);
    size_ = std::exchange(other.size_, 0);
    return *this;
  }
  char* data() const { return data_.get(); }
  size_t size() const { return size_; }
  // Growing loses the contents.
  char* at_least(size_t size) {
    if (!data_ || size > size_) *this = Bytes(size);
    return data();
  }

 private:
  Bytes(void* data, size_t size) : data_(static_cast<char*>(data)), size_(size) {
    if (!data && size) throw std::bad_alloc();
  }
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  std::unique_ptr<char, Free> data_;
  size_t size_ = 0;
};

// A mutex that a thread in a tight loop cannot keep for itself: whoever waits holds the gate, and so goes next.
class FairLock {
 public:
  void lock() {
    if (!wanted() && held_.try_lock()) return;
    ++waiting_;
    std::lock_guard gate(gate_);
    held_.lock();
    --waiting_;
  }
  void unlock() { held_.unlock(); }
  bool wanted() const { return waiting_.load(std::memory_order_relaxed); }

 private:
  std::mutex gate_, held_;
  std::atomic<int> waiting_ = 0;
};

}  // namespace aiocoll
