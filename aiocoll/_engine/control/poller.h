// What the engine's thread sleeps on: the sockets of the control channels, the listener and the links that parked
// groups wait for, a timer and a bell.
#pragma once

#include <poll.h>
#include <sys/epoll.h>

#include <atomic>
#include <vector>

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
  // Has the engine's thread attend to a parked group, by its id: now, or once a descriptor is ready.
  void summon(uint64_t group);
  void summon_when_ready(const pollfd& ready, uint64_t group);
  bool has_summons() const { return has_summons_; }
  std::vector<uint64_t> take_summons();

  Fd epoll{checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")};
  Fd bell = make_eventfd();
  std::atomic<bool> asleep{false};
  std::atomic<Seconds> reminder{kNever};

 private:
  std::mutex mutex_;
  std::vector<uint64_t> summons_;  // under mutex_
  std::atomic<bool> has_summons_{false};
};

}  // namespace aiocoll
