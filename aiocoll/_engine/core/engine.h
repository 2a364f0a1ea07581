// The thread that serves all the groups of one rank. It never takes the GIL.
#pragma once

#include <thread>

#include "core/group.h"

namespace aiocoll {

class Engine {
 public:
  Engine();
  ~Engine() { stop(); }
  void add(std::shared_ptr<Group> group);
  void wake();
  void stop();

  int epoll() const { return epoll_.get(); }
  static uint64_t key(uint64_t group, int peer) { return group << 16 | peer; }

 private:
  void run();
  void adopt_groups();
  void read_channels();
  bool sleep();

  Fd epoll_, bell_;
  std::atomic<bool> asleep_{false}, stopping_{false}, has_new_{false};
  std::mutex mutex_;
  std::vector<std::shared_ptr<Group>> new_groups_;     // under mutex_
  std::map<uint64_t, std::shared_ptr<Group>> groups_;  // the thread's own
  std::vector<pollfd> fds_;                            // likewise
  std::thread thread_;
};

}  // namespace aiocoll
