// Which of a rank's groups the engine's thread looks at in each turn. The others are parked, and cost it nothing until
// a timer of theirs is due or they are summoned. The engine's thread owns it.
#pragma once

#include <unordered_map>

#include "group/group.h"

namespace aiocoll {

class Agenda {
 public:
  struct Turn {
    bool moved = false;
    Seconds waited = kNever;  // the least time since a group that is worth spinning for has moved
  };

  Agenda(Poller& poller, std::function<void(const Group&)> on_closed)
      : poller_(poller), on_closed_(std::move(on_closed)) {}
  void add(std::shared_ptr<Group> group) { active_.push_back(std::move(group)); }
  // Serves each group that needs it once, and parks those that have gone quiet.
  Turn serve(Seconds time);
  // When serve() is next needed, unless the thread is woken.
  Seconds next_turn(Seconds time) const;
  void clear();

 private:
  struct Parked {
    std::shared_ptr<Group> group;
    Seconds timer;
  };
  void unpark(uint64_t id);
  bool serve(const std::shared_ptr<Group>& group, Seconds time, Turn& turn);

  Poller& poller_;
  const std::function<void(const Group&)> on_closed_;
  std::vector<std::shared_ptr<Group>> active_;
  std::unordered_map<uint64_t, Parked> parked_;  // by id
  std::set<std::pair<Seconds, uint64_t>> timers_;
};

}  // namespace aiocoll
