// A connected socket that never waits. Every byte that the engine sends or receives over one passes through here.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <span>

#include "base/base.h"

namespace aiocoll {

class Socket {
 public:
  explicit Socket(int fd = -1) : fd_(fd) {}

  // Both take their two buffers as one, which must not be empty, and say how many bytes moved.
  size_t send(std::span<const char> head, std::span<const char> rest = {}) {
    constexpr int kFlags = MSG_NOSIGNAL | MSG_DONTWAIT;
    if (rest.empty()) return moved(::send(fd(), head.data(), head.size(), kFlags), cannot_send_);
    if (head.size() + rest.size() > kFlat) return moved(sendmsg(fd(), Parts(head, rest).get(), kFlags), cannot_send_);
    char flat[kFlat];
    return send({flat, std::ranges::copy(rest, std::ranges::copy(head, flat).out).out});
  }

  size_t receive(std::span<char> head, std::span<char> rest = {}) {
    if (rest.empty()) return moved(recv(fd(), head.data(), head.size(), MSG_DONTWAIT), ended_);
    if (head.size() + rest.size() > kFlat) return moved(recvmsg(fd(), Parts(head, rest).get(), MSG_DONTWAIT), ended_);
    char flat[kFlat];
    const size_t all = receive({flat, head.size() + rest.size()}), first = std::min(all, head.size());
    std::copy_n(flat, first, head.data());
    std::copy_n(flat + first, all - first, rest.data());
    return all;
  }

  int fd() const { return fd_.get(); }
  bool open() const { return fd() >= 0; }
  // Sending may fail while what the peer said last is still to be read.
  bool cannot_send() const { return cannot_send_; }
  bool ended() const { return ended_; }

 private:
  // Up to this size, the kernel handles one flat buffer faster than a list of two.
  static constexpr size_t kFlat = 1024;

  struct Parts {
    Parts(std::span<const char> head, std::span<const char> rest)
        : parts{{const_cast<char*>(head.data()), head.size()}, {const_cast<char*>(rest.data()), rest.size()}} {}
    msghdr* get() { return &message; }
    iovec parts[2];
    msghdr message{.msg_iov = parts, .msg_iovlen = 2};
  };

  static size_t moved(ssize_t result, bool& over) {
    over |= result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR);
    return std::max<ssize_t>(result, 0);
  }

  Fd fd_;
  bool cannot_send_ = false, ended_ = false;
};

}  // namespace aiocoll
