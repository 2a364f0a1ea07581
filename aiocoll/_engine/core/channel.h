// The control connection to one peer: frames of a 4-byte length, a kind and a body. It never waits.
#pragma once

#include <sys/epoll.h>
#include <sys/socket.h>

#include <optional>

#include "core/wire.h"

namespace aiocoll {

constexpr size_t kMaxFrame = 16 << 20;

class Channel {
 public:
  Channel() = default;

  Channel(Fd socket, int epoll, uint64_t key) : socket_(std::move(socket)), epoll_(epoll) {
    epoll_event event{EPOLLIN, {.u64 = key}};
    checked(epoll_ctl(epoll, EPOLL_CTL_ADD, socket_.get(), &event), "epoll_ctl");
  }

  Channel& operator=(Channel&&) = default;
  ~Channel() { close(); }

  void post(Frame kind, std::string_view body = {}) {
    if (!socket_) return;
    outgoing_ += encode(static_cast<uint32_t>(body.size()));
    outgoing_ += static_cast<char>(kind);
    outgoing_ += body;
    flush();
  }

  void flush() {
    if (outgoing_.empty()) return;
    const ssize_t sent = send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0) {
      outgoing_.erase(0, sent);
    } else if (errno != EAGAIN && errno != EINTR) {
      outgoing_.clear();  // reading reports the end, after whatever the peer said last
    }
  }

  // Reads what has come, or part of it. Returns false once there is no more for now.
  bool fill() {
    if (!socket_) return false;
    incoming_.erase(0, std::exchange(parsed_, 0));
    char buffer[16 << 10];
    const ssize_t got = recv(socket_.get(), buffer, sizeof buffer, MSG_DONTWAIT);
    if (got > 0) {
      incoming_.append(buffer, got);
    } else if (got == 0 || (errno != EAGAIN && errno != EINTR)) {
      ended_ = true;
    }
    return got > 0;
  }

  std::optional<std::pair<Frame, std::string>> next() {
    constexpr size_t kPrefix = sizeof(uint32_t) + sizeof(Frame);
    const std::string_view rest = std::string_view(incoming_).substr(parsed_);
    if (rest.size() < kPrefix) return {};
    const size_t size = decode<uint32_t>(rest);
    if (size > kMaxFrame) throw ProtocolError("a frame is too large");
    if (rest.size() < kPrefix + size) return {};
    parsed_ += kPrefix + size;
    return std::pair(static_cast<Frame>(rest[kPrefix - 1]), std::string(rest.substr(kPrefix, size)));
  }

  void close() {
    // Closing alone would leave it registered while a child that is about to exec holds a copy.
    if (socket_) epoll_ctl(epoll_, EPOLL_CTL_DEL, socket_.get(), nullptr);
    socket_ = Fd();
    incoming_ = outgoing_ = {};
    parsed_ = 0;
  }

  bool open() const { return static_cast<bool>(socket_); }
  bool ended() const { return ended_; }
  bool backlog() const { return !outgoing_.empty(); }

 private:
  Fd socket_;
  int epoll_ = -1;
  bool ended_ = false;
  std::string incoming_, outgoing_;
  size_t parsed_ = 0;
};

}  // namespace aiocoll
