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

void Poller::summon(uint64_t group) {
  {
    std::lock_guard lock(mutex_);
    summons_.push_back(group);
    has_summons_ = true;
  }
  wake();
}

// It tells once. Closing the descriptor ends the watch, and one that outlasts its wait only costs a look.
void Poller::summon_when_ready(const pollfd& ready, uint64_t group) {
  static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT);
  epoll_event event{static_cast<uint32_t>(ready.events) | EPOLLONESHOT, {.u64 = group}};
  if (epoll_ctl(epoll.get(), EPOLL_CTL_MOD, ready.fd, &event) < 0)
    checked(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, ready.fd, &event), "epoll_ctl");
}

std::vector<uint64_t> Poller::take_summons() {
  if (!has_summons_) return {};
  std::lock_guard lock(mutex_);
  has_summons_ = false;
  return std::exchange(summons_, {});
}

}  // namespace aiocoll
