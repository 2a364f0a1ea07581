// TLS 1.3 from OpenSSL, between ends that share a key and have no certificate.
#pragma once

#include <span>
#include <string_view>

#include "base/base.h"

namespace aiocoll {

// One end of a connection, over a socket that it does not own and that never waits.
class Tls {
 public:
  // What a call fails with if the peer lacks the key, or if bytes were changed on their way.
  static constexpr int kForged = EBADMSG;
  virtual ~Tls() = default;

  // These answer as send(2) and recv(2) do. The last two go on with the handshake if they must.
  virtual ssize_t shake_hands() = 0;
  // After EAGAIN it must be given the same bytes, perhaps with more behind them: some may have left already.
  virtual ssize_t send(std::span<const char> head, std::span<const char> rest) = 0;
  // Gives at most one record, and takes no more from the socket. So the socket's readiness still tells of the next.
  virtual ssize_t receive(std::span<char> head, std::span<char> rest) = 0;

  // For bulk data: from now on receive() fills its buffers if it can, and readiness tells nothing until it has failed
  // to.
  virtual void read_ahead() = 0;
  virtual bool has_sent() const = 0;
};

// Safe from any thread.
class TlsKey {
 public:
  static const bool kAvailable;  // false in a build without OpenSSL
  static std::shared_ptr<const TlsKey> make(std::string_view secret);
  virtual ~TlsKey() = default;
  virtual std::unique_ptr<Tls> start(int socket, bool dials) const = 0;
};

}  // namespace aiocoll
