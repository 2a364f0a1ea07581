// How a group's engines find that all have opened it. Each greets every peer, and says when it has all their greetings.
// So nobody is done before everybody has heard from everybody, and no later frame meets an engine that lacks the group.
#pragma once

#include "control/peers.h"
#include "group/events.h"

namespace aiocoll {

class Formation {
 public:
  Formation(Peers& peers, const EventSink& events, std::string greeting);
  // Greets every peer.
  void begin();
  // These two take the frames of those names, and emit Greeted and Opened in their turn.
  void on_greeting(int peer, std::string_view greeting);
  void on_formed(int peer);
  bool greeted(int peer) const { return steps_[peer] >= kGreeted; }
  // The ranks that forming waits for.
  std::vector<int> awaited() const;

 private:
  enum Step : uint8_t { kNothing, kGreeted, kFormed };

  void reach(int peer, Step step, std::string_view greeting = {});

  Peers& peers_;
  const EventSink& events_;
  const std::string greeting_;
  std::vector<Step> steps_;
  int reached_[3] = {};
  std::vector<std::string> greetings_;  // by rank, until all have come
};

}  // namespace aiocoll
