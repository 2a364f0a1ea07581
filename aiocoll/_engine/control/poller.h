// What the engine's thread sleeps on: the sockets of the control channels and the listener, a timer and a bell.
#pragma once

#include <sys/epoll.h>

#include <atomic>

#include "links/socket.h"

namespace aiocoll {

// Safe from any thread.
class Poller {
 public:
  // Has the engine's thread hear of a socket's events under `key`.
  void watch(const Socket& socket, uint64_t key, uint32_t events = EPOLLIN);
  // Stops watching a socket, and takes it out of its variable.
  Socket unwatch(Socket& socket);
  // Has the channels and the listener tended by then.
  void remind(Seconds time);
  // Wakes the engine's thread, if it sleeps.
  void wake();

  Fd epoll{checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")};
  Fd bell = make_eventfd();
  std::atomic<bool> asleep{false};
  std::atomic<Seconds> reminder{kNever};
};

}  // namespace aiocoll
