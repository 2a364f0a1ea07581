// The thread that serves all the groups of one rank. It never takes the GIL.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "core/group.h"

namespace aiocoll {

class Engine {
 public:
  Engine()
      : epoll_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
        bell_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")),
        thread_([this] { run(); }) {}

  ~Engine() { stop(); }

  void add(std::shared_ptr<Group> group) {
    {
      std::lock_guard lock(mutex_);
      new_groups_.push_back(std::move(group));
      has_new_ = true;
    }
    wake();
  }

  void wake() {
    if (asleep_.load() && asleep_.exchange(false)) eventfd_write(bell_.get(), 1);
  }

  void stop() {
    if (stopping_.exchange(true)) return;
    wake();
    thread_.join();
    groups_.clear();
    new_groups_.clear();
    epoll_ = Fd();
    bell_ = Fd();
  }

  int epoll() const { return epoll_.get(); }

 private:
  // How often a thread that is busy moving data looks at the control channels.
  static constexpr Seconds kListenEvery = 250e-6;

  void run() {
    pthread_setname_np(pthread_self(), "aiocoll-engine");
    // Signals must reach a thread that runs Python.
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);

    for (Seconds moved_at = 0, listened_at = 0; !stopping_;) {
      if (has_new_) adopt_groups();
      const Seconds time = now();
      if (time - listened_at > kListenEvery) {
        listened_at = time;
        read_channels();
      }
      bool moved = false;
      Seconds spin = 0;
      std::erase_if(groups_, [](auto& entry) { return entry.second->closed(); });
      for (auto& [id, group] : groups_) {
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

  void adopt_groups() {
    std::lock_guard lock(mutex_);
    has_new_ = false;
    for (auto& group : std::exchange(new_groups_, {})) groups_.emplace(group->id, group);
  }

  void read_channels() {
    epoll_event events[64];
    const int count = epoll_wait(epoll_.get(), events, std::size(events), 0);
    for (int i = 0; i < count; ++i) {
      const uint64_t key = events[i].data.u64;
      if (const auto found = groups_.find(key >> 16); found != groups_.end()) found->second->on_readable(key & 0xffff);
    }
  }

  // Returns true at once if the last look before sleeping moved something.
  bool sleep() {
    // Set first: a caller that changes a group after the look below then rings the bell.
    asleep_ = true;
    fds_ = {{bell_.get(), POLLIN, 0}, {epoll_.get(), POLLIN, 0}};
    bool moved = false;
    Seconds until = kNever;
    for (auto& [id, group] : groups_) {
      if (group->busy()) moved |= group->prepare_to_sleep(fds_);
      until = group->closed() ? 0 : std::min(until, group->next_timer());
    }
    if (!moved && !has_new_ && !stopping_) {
      const Seconds wait = std::clamp(until - now(), 0.0, 3600.0);
      const timespec timeout{static_cast<time_t>(wait), static_cast<long>(std::fmod(wait, 1) * 1e9)};
      ppoll(fds_.data(), fds_.size(), &timeout, nullptr);
    }
    asleep_ = false;
    if (eventfd_t count; fds_[0].revents) eventfd_read(bell_.get(), &count);
    if (fds_[1].revents) read_channels();
    return moved;
  }

  Fd epoll_, bell_;
  std::atomic<bool> asleep_{false}, stopping_{false}, has_new_{false};
  std::mutex mutex_;
  std::vector<std::shared_ptr<Group>> new_groups_;     // under mutex_
  std::map<uint64_t, std::shared_ptr<Group>> groups_;  // the thread's own
  std::vector<pollfd> fds_;                            // likewise
  std::thread thread_;
};

}  // namespace aiocoll
