// A rank's one port. The engine's thread accepts every connection, since those of peers' engines must not need the GIL.
// It reads their openings, and keeps the others, which their first byte tells apart, for Python to take.
#pragma once

#include "control/channel.h"

namespace aiocoll {

// Safe from any thread.
class Listener {
 public:
  static constexpr uint64_t kKey = 0;  // in the poller

  struct Caller {
    Socket socket;
    Seconds since;
    Opening opening{};
    size_t received = 0;
  };
  struct News {
    std::vector<Caller> opened;
    int shortage = 0;  // the errno, if a connection waits that this process lacks the means to accept
  };

  // Python's connections begin with `pythons_byte`. Beyond `room` that are unproven, more wait in the kernel.
  Listener(std::shared_ptr<Poller> poller, Socket socket, char pythons_byte, size_t room);
  ~Listener() { close(); }

  // Accepts TLS from now on. This waits for a channel that has it, since a key takes some milliseconds to make.
  void offer_tls(std::shared_ptr<const TlsKey> tls);
  // Frees the port at once.
  void close();
  // Readable while take() has something.
  int bell() const { return bell_.get(); }

  // Takes a connection that is for Python. Throws what accept(2) would fail with.
  Fd take();
  // Accepts and reads, and gives the engines' connections whose openings are whole.
  News poll();

 private:
  bool crowded();
  bool waiting() const;
  bool serve(Caller& caller, Seconds timeout, News& news);

  const std::shared_ptr<Poller> poller_;
  const char pythons_byte_;
  const size_t room_;
  std::mutex mutex_;
  std::shared_ptr<const TlsKey> tls_;
  Socket socket_;
  Fd bell_ = make_eventfd();
  std::list<Caller> callers_;  // oldest first
  std::mutex python_mutex_;    // for these two, so that Python never waits for a key exchange
  std::deque<Socket> for_python_;
  int shortage_ = 0;
};

}  // namespace aiocoll
