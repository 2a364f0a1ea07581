// The thread that serves all the groups of one rank, and their control channels. It never takes the GIL.
#pragma once

#include <thread>

#include "thread/agenda.h"
#include "thread/switchboard.h"

namespace aiocoll {

class Engine {
 public:
  Engine() : thread_([this] { run(); }) {}
  ~Engine() { stop(); }

  // These two hand the thread something to serve from its next turn. A listener replaces the last.
  void add(std::shared_ptr<Group> group);
  void listen(std::shared_ptr<Listener> listener);
  // Ends the thread, and lets go of its groups and descriptors.
  void stop();

  const std::shared_ptr<Poller> poller = std::make_shared<Poller>();
  const std::shared_ptr<GroupEventQueue> events = std::make_shared<GroupEventQueue>();

 private:
  void hand_over(const std::function<void()>& put);
  void run();
  void take_over();
  void sleep();

  std::atomic<bool> stopping_{false}, has_new_{false};
  std::mutex mutex_;
  std::vector<std::shared_ptr<Group>> new_groups_;                                      // under mutex_
  std::shared_ptr<Listener> new_listener_;                                              // likewise
  Switchboard switchboard_{*poller};                                                    // the thread's own
  Agenda agenda_{*poller, [this](const Group& group) { switchboard_.remove(group); }};  // likewise
  std::thread thread_;
};

}  // namespace aiocoll
