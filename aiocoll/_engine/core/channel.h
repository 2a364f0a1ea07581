// The control connection to one peer: frames of a 4-byte length, a kind and a body. It never waits.
#pragma once

#include <optional>

#include "core/wire.h"

namespace aiocoll {

constexpr size_t kMaxFrame = 16 << 20;

class Channel {
 public:
  Channel() = default;
  Channel(Fd socket, int epoll, uint64_t key);
  Channel& operator=(Channel&&) = default;
  ~Channel() { close(); }

  void post(Frame kind, std::string_view body = {});
  void flush();
  // Reads what has come, or part of it. Returns false once there is no more for now.
  bool fill();
  std::optional<std::pair<Frame, std::string>> next();
  void close();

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
