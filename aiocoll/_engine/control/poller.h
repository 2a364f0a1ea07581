// What the engine's thread sleeps on: the sockets of the control channels and the listener, a timer and a bell.
#pragma once

#include <sys/epoll.h>

#include <atomic>

#include "links/socket.h"

namespace aiocoll {

// Safe from any thread.
class Poller {
 public:
  void watch(const Socket& socket, uint64_t key, uint32_t events = EPOLLIN) {
    epoll_event event{events, {.u64 = key}};
    checked(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, socket.fd(), &event), "epoll_ctl");
  }

  // Closing alone would leave a socket registered while a child that is about to exec holds a copy.
  Socket unwatch(Socket& socket) {
    if (socket.open()) epoll_ctl(epoll.get(), EPOLL_CTL_DEL, socket.fd(), nullptr);
    return std::exchange(socket, Socket());
  }

  // Has the channels and the listener tended by then.
  void remind(Seconds time) {
    for (Seconds seen = reminder.load(); time < seen;) {
      if (reminder.compare_exchange_weak(seen, time)) return wake();
    }
  }

  void wake() {
    if (asleep.load() && asleep.exchange(false)) eventfd_write(bell.get(), 1);
  }

  Fd epoll{checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")};
  Fd bell = make_eventfd();
  std::atomic<bool> asleep{false};
  std::atomic<Seconds> reminder{kNever};
};

}  // namespace aiocoll
