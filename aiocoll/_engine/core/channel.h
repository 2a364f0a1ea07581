// The control connection to one peer: frames of a 4-byte length, a kind and a body. It never waits.
#pragma once

#include <sys/epoll.h>

#include <optional>

#include "core/wire.h"
#include "links/socket.h"

namespace aiocoll {

constexpr size_t kMaxFrame = 16 << 20;

class Channel {
 public:
  Channel() = default;

  Channel(Socket socket, int epoll, uint64_t key) : socket_(std::move(socket)), epoll_(epoll) {
    epoll_event event{EPOLLIN, {.u64 = key}};
    checked(epoll_ctl(epoll, EPOLL_CTL_ADD, socket_.fd(), &event), "epoll_ctl");
  }

  Channel& operator=(Channel&&) = default;
  ~Channel() { close(); }

  void post(Frame kind, std::string_view body = {}) {
    if (!open()) return;
    outgoing_ += encode(static_cast<uint32_t>(body.size()));
    outgoing_ += static_cast<char>(kind);
    outgoing_ += body;
    flush();
  }

  void flush() {
    if (outgoing_.empty()) return;
    outgoing_.erase(0, socket_.send(outgoing_));
    if (socket_.cannot_send()) outgoing_.clear();  // reading reports the end, after whatever the peer said last
  }

  // Reads what has come, or part of it. Returns false once there is no more for now.
  bool fill() {
    if (!open()) return false;
    incoming_.erase(0, std::exchange(parsed_, 0));
    char buffer[16 << 10];
    const size_t got = socket_.receive(buffer);
    incoming_.append(buffer, got);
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
    if (open()) epoll_ctl(epoll_, EPOLL_CTL_DEL, socket_.fd(), nullptr);
    socket_ = Socket();
    incoming_ = outgoing_ = {};
    parsed_ = 0;
  }

  bool open() const { return socket_.open(); }
  bool ended() const { return socket_.ended(); }
  bool backlog() const { return !outgoing_.empty(); }

 private:
  Socket socket_;
  int epoll_ = -1;
  std::string incoming_, outgoing_;
  size_t parsed_ = 0;
};

}  // namespace aiocoll
