// A connected socket that never waits. Every byte that the engine sends or receives over one passes through here.
#pragma once

#include <sys/socket.h>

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
  Socket& operator=(Socket other) noexcept;
  ~Socket() { release(); }
  Fd release();

  // Starts to connect, with TLS if there is a key. Sending moves nothing until that has succeeded. Throws only for what
  // this process lacks.
  static Socket dial(const Address& address, const TlsKey* key);
  // Takes a listener's next connection, or gives none with error() saying why.
  Socket accept();
  // The next byte, which stays to be read.
  std::optional<char> peek();
  void accept_tls(const TlsKey& key) { tls_ = key.start(fd(), false); }
  Tls* tls() const { return tls_.get(); }

  // Both take their two buffers as one, which must not be empty, and say how many bytes moved. See also tls.h.
  size_t send(std::span<const char> head, std::span<const char> rest = {});
  size_t receive(std::span<char> head, std::span<char> rest = {});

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
  size_t moved(ssize_t result, bool& over);

  Fd fd_;
  std::unique_ptr<Tls> tls_;
  struct {
    bool cannot_send = false, ended = false;
    int error = 0;
  } state_;
};

}  // namespace aiocoll
