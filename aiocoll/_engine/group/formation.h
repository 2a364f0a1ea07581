// How a group's engines find that all have opened it. Each greets every peer, and says when it has all their greetings.
// So nobody is done before everybody has heard from everybody, and no later frame meets an engine that lacks the group.
#pragma once

#include "control/peers.h"
#include "group/events.h"

namespace aiocoll {

class Formation {
 public:
  Formation(Peers& peers, const EventSink& events, std::string greeting)
      : peers_(peers), events_(events), greeting_(std::move(greeting)), steps_(peers.size), greetings_(peers.size) {}

  void begin() {
    peers_.tell_all(Frame::kGreeting, greeting_);
    reach(peers_.rank, kGreeted, greeting_);
  }

  // The peer drops a greeting that comes before it has opened the group, so it gets one more.
  void on_greeting(int peer, std::string_view greeting) {
    if (greeted(peer)) return;
    peers_.post(peer, Frame::kGreeting, greeting_);
    reach(peer, kGreeted, greeting);
  }

  void on_formed(int peer) {
    if (steps_[peer] == kGreeted) reach(peer, kFormed);
  }

  bool greeted(int peer) const { return steps_[peer] >= kGreeted; }
  // The ranks that forming waits for.
  std::vector<int> awaited() const {
    std::vector<int> ranks;
    for (int peer = 0; peer < peers_.size; ++peer) {
      if (steps_[peer] < (reached_[kGreeted] < peers_.size ? kGreeted : kFormed)) ranks.push_back(peer);
    }
    return ranks;
  }

 private:
  enum Step : uint8_t { kNothing, kGreeted, kFormed };

  void reach(int peer, Step step, std::string_view greeting = {}) {
    steps_[peer] = step;
    if (step == kGreeted) greetings_[peer] = greeting;
    if (++reached_[step] < peers_.size) return;
    if (step == kFormed) return events_.emit(events::Opened{});
    events_.emit(events::Greeted{std::exchange(greetings_, {})});
    peers_.tell_all(Frame::kFormed, {});
    reach(peers_.rank, kFormed);
  }

  Peers& peers_;
  const EventSink& events_;
  const std::string greeting_;
  std::vector<Step> steps_;
  int reached_[3] = {};
  std::vector<std::string> greetings_;  // by rank, until all have come
};

}  // namespace aiocoll
