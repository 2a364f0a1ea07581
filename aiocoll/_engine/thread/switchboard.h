// Connects a rank's control channels to its groups: it hands each frame, connection and change of contact to the groups
// that it concerns, and keeps the heartbeat. The engine's thread owns it.
#pragma once

#include "control/listener.h"
#include "group/group.h"

namespace aiocoll {

class Switchboard {
 public:
  explicit Switchboard(Poller& poller) : poller_(poller) {}
  void listen(std::shared_ptr<Listener> listener);
  // Begins to serve a group, which then greets its peers.
  void add(const std::shared_ptr<Group>& group);
  void close();
  void remove(const Group& group);
  // Reads the sockets that are ready, and delivers what has come.
  void read();
  Seconds next_timer() const { return std::min(next_beat_, poller_.reminder.load()); }

  // Sends the heartbeat and tends the channels, if either is due.
  void run_timers(Seconds time);

 private:
  void each_channel(const std::function<void(Channel&)>& visit);
  void beat(Seconds time);
  void accept();
  void deliver(Channel& channel, Channel::News news);
  void route(const Channel& channel, Message message);

  Poller& poller_;
  std::shared_ptr<Listener> listener_;
  std::map<uint64_t, std::shared_ptr<Group>> groups_;
  std::map<uint64_t, std::weak_ptr<Channel>> channels_;  // by id; the groups own them
  std::map<Key, std::weak_ptr<Channel>> by_key_;
  Seconds next_beat_ = kNever;
};

}  // namespace aiocoll
