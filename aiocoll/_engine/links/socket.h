// A connected socket that never waits. Every byte that the engine sends or receives over one passes through here.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <span>
#include <string>

#include "links/tls.h"

namespace aiocoll {

// Where a peer's engine listens.
struct Address {
  Address(const std::string& numeric_host, int port);
  sockaddr_storage name{};
  socklen_t size = 0;
};

// A forked child lets go of every one: a child that kept them would hide its parent's death from the peers.
class Socket {
 public:
  explicit Socket(Fd fd = Fd(), std::unique_ptr<Tls> tls = {});
  Socket(Socket&&) = default;
  Socket& operator=(Socket other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(tls_, other.tls_);
    std::swap(state_, other.state_);
    return *this;
  }
  ~Socket() { release(); }
  Fd release();

  // Starts to connect, with TLS if there is a key. Sending moves nothing until that has succeeded. Throws only for what
  // this process lacks.
  static Socket dial(const Address& address, const TlsKey* key);
  // Of a listener: a connection, or none with error() saying why.
  Socket accept();
  // The next byte, which stays to be read.
  std::optional<char> peek() {
    char first;
    return moved(recv(fd(), &first, 1, MSG_DONTWAIT | MSG_PEEK), state_.ended) ? std::optional(first) : std::nullopt;
  }
  void accept_tls(const TlsKey& key) { tls_ = key.start(fd(), false); }
  Tls* tls() const { return tls_.get(); }

  // Both take their two buffers as one, which must not be empty, and say how many bytes moved. See also tls.h.
  size_t send(std::span<const char> head, std::span<const char> rest = {}) {
    if (tls_) return moved(tls_->send(head, rest), state_.cannot_send);
    constexpr int kFlags = MSG_NOSIGNAL | MSG_DONTWAIT;
    if (rest.empty()) return moved(::send(fd(), head.data(), head.size(), kFlags), state_.cannot_send);
    if (head.size() + rest.size() > kFlat)
      return moved(sendmsg(fd(), Parts(head, rest).get(), kFlags), state_.cannot_send);
    char flat[kFlat];
    return send({flat, std::ranges::copy(rest, std::ranges::copy(head, flat).out).out});
  }

  size_t receive(std::span<char> head, std::span<char> rest = {}) {
    if (tls_) return moved(tls_->receive(head, rest), state_.ended);
    if (rest.empty()) return moved(recv(fd(), head.data(), head.size(), MSG_DONTWAIT), state_.ended);
    if (head.size() + rest.size() > kFlat)
      return moved(recvmsg(fd(), Parts(head, rest).get(), MSG_DONTWAIT), state_.ended);
    char flat[kFlat];
    const size_t all = receive({flat, head.size() + rest.size()}), first = std::min(all, head.size());
    std::copy_n(flat, first, head.data());
    std::copy_n(flat + first, all - first, rest.data());
    return all;
  }

  // Over a unix socket a file can go with the bytes. One that this process had no descriptor for arrives empty.
  size_t send_with(std::span<const char> bytes, const Fd& file);
  size_t receive_with(std::span<char> bytes, std::deque<Fd>& files);

  int fd() const { return fd_.get(); }
  bool open() const { return fd() >= 0; }
  // Sending may fail while what the peer said last is still to be read.
  bool cannot_send() const { return state_.cannot_send; }
  bool ended() const { return state_.ended; }
  // The first errno, or 0 if the peer has only closed its end.
  int error() const { return state_.error; }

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

  size_t moved(ssize_t result, bool& over) {
    if (result > 0) return result;
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    if (result < 0 && !state_.error) state_.error = errno;
    over = true;
    return 0;
  }

  Fd fd_;
  std::unique_ptr<Tls> tls_;
  struct {
    bool cannot_send = false, ended = false;
    int error = 0;
  } state_;
};

}  // namespace aiocoll
