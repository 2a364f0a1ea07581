#include "control/poller.h"

namespace aiocoll {

void Poller::watch(const Socket& socket, uint64_t key, uint32_t events) {
  epoll_event event{events, {.u64 = key}};
  checked(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, socket.fd(), &event), "epoll_ctl");
}

// Closing alone would leave a socket registered while a child that is about to exec holds a copy.
Socket Poller::unwatch(Socket& socket) {
  if (socket.open()) epoll_ctl(epoll.get(), EPOLL_CTL_DEL, socket.fd(), nullptr);
  return std::exchange(socket, Socket());
}

void Poller::remind(Seconds time) {
  for (Seconds seen = reminder.load(); time < seen;) {
    if (reminder.compare_exchange_weak(seen, time)) return wake();
  }
}

void Poller::wake() {
  if (asleep.load() && asleep.exchange(false)) eventfd_write(bell.get(), 1);
}

}  // namespace aiocoll
