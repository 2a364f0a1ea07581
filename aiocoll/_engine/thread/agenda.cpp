#include "thread/agenda.h"

#include <algorithm>

namespace aiocoll {

// A group stays active for so long after a lease, so that the next caller to take one need not wake this thread.
constexpr Seconds kLinger = 3 * Group::kLease;

Agenda::Turn Agenda::serve(Seconds time) {
  for (const uint64_t id : poller_.take_summons()) unpark(id);
  while (!timers_.empty() && timers_.begin()->first <= time) unpark(timers_.begin()->second);
  Turn turn;
  std::erase_if(active_, [&](const std::shared_ptr<Group>& group) { return !serve(group, time, turn); });
  return turn;
}

// Says whether the group stays active.
bool Agenda::serve(const std::shared_ptr<Group>& group, Seconds time, Turn& turn) {
  const bool moved = (group->needs_engine(time) || time >= group->next_timer()) && group->service(time);
  if (group->closed()) return on_closed_(*group), false;
  turn.moved |= moved;
  if (moved) return true;
  if (!group->needs_engine(time)) {
    if (time < group->leased_until() + kLinger) return true;
  } else if (const Seconds waited = time - group->moved_at(); waited < group->pacing.spin) {
    turn.waited = std::min(turn.waited, waited);
    return true;
  }
  const std::optional<Seconds> timer = group->park();
  if (!timer) return true;
  parked_.emplace(group->id, Parked{group, *timer});
  timers_.emplace(*timer, group->id);
  return false;
}

void Agenda::unpark(uint64_t id) {
  const auto node = parked_.extract(id);
  if (!node) return;
  timers_.erase({node.mapped().timer, id});
  active_.push_back(std::move(node.mapped().group));
}

Seconds Agenda::next_turn(Seconds time) const {
  if (poller_.has_summons()) return time;
  Seconds next = timers_.empty() ? kNever : timers_.begin()->first;
  for (const auto& group : active_) {
    const Seconds lease = group->leased_until();
    const Seconds look = group->needs_engine(time) ? time : lease > time ? lease : time + Group::kLease;
    next = std::min({next, look, group->next_timer()});
  }
  return next;
}

void Agenda::clear() {
  active_.clear();
  parked_.clear();
  timers_.clear();
}

}  // namespace aiocoll
