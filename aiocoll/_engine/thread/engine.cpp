#include "thread/engine.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <cmath>

namespace aiocoll {

// How often a thread that is busy moving data looks at the control channels.
constexpr Seconds kListenEvery = 250e-6;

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

  for (Seconds moved_at = 0, listened_at = 0; !stopping_;) {
    if (has_new_) take_over();
    const Seconds time = now();
    if (time - listened_at > kListenEvery) {
      listened_at = time;
      switchboard_.read();
    }
    if (time >= switchboard_.next_timer()) switchboard_.run_timers(time);
    bool moved = false;
    Seconds spin = 0;
    for (auto& [key, group] : switchboard_.open_groups()) {
      if (group->busy() || time >= group->next_timer()) moved |= group->service(time);
      if (group->busy()) spin = std::max(spin, group->spin);
    }
    if (!moved && time - moved_at < spin) {
      relax(time - moved_at);
    } else if (moved || sleep()) {
      moved_at = now();
    } else {
      listened_at = now();
    }
  }
}

void Engine::take_over() {
  std::lock_guard lock(mutex_);
  has_new_ = false;
  if (new_listener_) switchboard_.listen(std::exchange(new_listener_, nullptr));
  for (auto& group : std::exchange(new_groups_, {})) switchboard_.add(group);
}

// Returns true at once if the last look before sleeping moved something.
bool Engine::sleep() {
  // Set first: a caller that changes a group after the look below then rings the bell.
  poller->asleep = true;
  fds_ = {{poller->bell.get(), POLLIN, 0}, {poller->epoll.get(), POLLIN, 0}};
  bool moved = false;
  Seconds until = kNever;
  for (auto& [key, group] : switchboard_.open_groups()) {
    if (group->busy()) moved |= group->prepare_to_sleep(fds_);
    until = std::min(until, group->next_timer());
  }
  if (!moved && !has_new_ && !stopping_) {
    const Seconds wait = std::clamp(std::min(until, switchboard_.next_timer()) - now(), 0.0, 3600.0);
    const timespec timeout{static_cast<time_t>(wait), static_cast<long>(std::fmod(wait, 1) * 1e9)};
    ppoll(fds_.data(), fds_.size(), &timeout, nullptr);
  }
  poller->asleep = false;
  if (eventfd_t count; fds_[0].revents) eventfd_read(poller->bell.get(), &count);
  if (fds_[1].revents) switchboard_.read();
  return moved;
}

}  // namespace aiocoll
