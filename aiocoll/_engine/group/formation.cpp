#include "group/formation.h"

namespace aiocoll {

Formation::Formation(Peers& peers, const EventSink& events, std::string greeting)
    : peers_(peers), events_(events), greeting_(std::move(greeting)), steps_(peers.size), greetings_(peers.size) {}

void Formation::begin() {
  peers_.tell_all(Frame::kGreeting, greeting_);
  reach(peers_.rank, kGreeted, greeting_);
}

// The peer drops a greeting that comes before it has opened the group, so it gets one more.
void Formation::on_greeting(int peer, std::string_view greeting) {
  if (greeted(peer)) return;
  peers_.post(peer, Frame::kGreeting, greeting_);
  reach(peer, kGreeted, greeting);
}

void Formation::on_formed(int peer) {
  if (steps_[peer] == kGreeted) reach(peer, kFormed);
}

std::vector<int> Formation::awaited() const {
  std::vector<int> ranks;
  for (int peer = 0; peer < peers_.size; ++peer) {
    if (steps_[peer] < (reached_[kGreeted] < peers_.size ? kGreeted : kFormed)) ranks.push_back(peer);
  }
  return ranks;
}

void Formation::reach(int peer, Step step, std::string_view greeting) {
  steps_[peer] = step;
  if (step == kGreeted) greetings_[peer] = greeting;
  if (++reached_[step] < peers_.size) return;
  if (step == kFormed) return events_.emit(events::Opened{});
  events_.emit(events::Greeted{std::exchange(greetings_, {})});
  peers_.tell_all(Frame::kFormed, {});
  reach(peers_.rank, kFormed);
}

}  // namespace aiocoll
