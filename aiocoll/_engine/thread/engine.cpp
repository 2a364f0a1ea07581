#include "thread/engine.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <cmath>

namespace aiocoll {

// How often a thread that is moving data, or spinning, looks at the control channels and the parked groups' links.
constexpr Seconds kListenEvery = 250e-6, kListenEveryWhileIdle = 20e-6;

void Engine::add(std::shared_ptr<Group> group) {
  hand_over([&] { new_groups_.push_back(std::move(group)); });
}

void Engine::listen(std::shared_ptr<Listener> listener) {
  hand_over([&] { new_listener_ = std::move(listener); });
}

void Engine::stop() {
  if (stopping_.exchange(true)) return;
  poller->wake();
  thread_.join();
  switchboard_.close();
  agenda_.clear();
  new_groups_.clear();
  if (new_listener_) new_listener_->close();
  poller->epoll = Fd();
  poller->bell = Fd();
  events->close();
}

void Engine::hand_over(const std::function<void()>& put) {
  {
    std::lock_guard lock(mutex_);
    put();
    has_new_ = true;
  }
  poller->wake();
}

void Engine::run() {
  pthread_setname_np(pthread_self(), "aiocoll-engine");
  // Signals must reach a thread that runs Python.
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  for (Seconds listened_at = 0; !stopping_;) {
    if (has_new_) take_over();
    const Seconds time = now();
    if (time >= switchboard_.next_timer()) switchboard_.run_timers(time);
    const auto [moved, waited] = agenda_.serve(time);
    if (!moved && waited == kNever) {
      sleep();
      listened_at = now();
    } else if (time - listened_at > (moved ? kListenEvery : kListenEveryWhileIdle)) {
      listened_at = time;
      switchboard_.read();
    } else if (!moved) {
      relax(waited);
    }
  }
}

void Engine::take_over() {
  std::lock_guard lock(mutex_);
  has_new_ = false;
  if (new_listener_) switchboard_.listen(std::exchange(new_listener_, nullptr));
  for (auto& group : std::exchange(new_groups_, {})) {
    switchboard_.add(group);
    agenda_.add(group);
  }
}

void Engine::sleep() {
  // Set first: a caller that changes a group after the look below then rings the bell.
  poller->asleep = true;
  const Seconds time = now(), until = std::min(agenda_.next_turn(time), switchboard_.next_timer());
  const Seconds wait = has_new_ || stopping_ ? 0 : std::clamp(until - time, 0.0, 3600.0);
  const timespec timeout{static_cast<time_t>(wait), static_cast<long>(std::fmod(wait, 1) * 1e9)};
  pollfd fds[] = {{poller->bell.get(), POLLIN, 0}, {poller->epoll.get(), POLLIN, 0}};
  ppoll(fds, std::size(fds), &timeout, nullptr);
  poller->asleep = false;
  if (eventfd_t count; fds[0].revents) eventfd_read(poller->bell.get(), &count);
  if (fds[1].revents) switchboard_.read();
}

}  // namespace aiocoll
