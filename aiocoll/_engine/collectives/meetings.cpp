#include "collectives/meetings.h"

#include "base/base.h"

namespace aiocoll {

static uint64_t scramble(uint64_t number) {
  number = (number ^ number >> 32) * 0x9E3779B97F4A7C15;
  return (number ^ number >> 29) * 0xBF58476D1CE4E5B9;
}

void Meetings::come(uint64_t call, const std::string& key, uint64_t signature) {
  Entry& entry = line_of(key);
  Line& line = entry.second;
  if (const Open meeting = arrive(rank_, line, signature); meeting == line.open.end()) {
    notes.push_back({KeyNote::kCameLate, key, 0, signature, static_cast<uint64_t>(line.quitter)});
    report_abandoned(call, line, line.came[rank_] - 1);
  } else {
    pending_.emplace(meeting->second.call = call, Pending{&entry, meeting});
    notes.push_back({KeyNote::kCame, key, 0, signature});
    propose_if_all_came(entry, meeting);
  }
  tidy(entry);
}

void Meetings::hear(int peer, const KeyNote& note) {
  const bool comes = note.kind == KeyNote::kCame || note.kind == KeyNote::kCameLate;
  const bool gives_up = note.kind == KeyNote::kCameLate || note.kind == KeyNote::kAbandoned;
  if (note.kind > KeyNote::kRetired || (gives_up && note.value >= static_cast<uint64_t>(size_)))
    throw ProtocolError("a note about a key makes no sense");
  Entry& entry = line_of(note.key);
  Line& line = entry.second;
  if (note.kind == KeyNote::kRetired) return close_line(line, peer), tidy(entry);
  // A note about a meeting that was abandoned may come after its line has gone, and another has begun.
  const Open meeting = comes ? arrive(peer, line, note.check) : line.open.find(line.came[peer] - 1 - note.back);
  if (meeting != line.open.end()) {
    if (gives_up) {
      abandon(line, meeting, note.value);
    } else if (comes) {
      propose_if_all_came(entry, meeting);
    } else {
      count_proposal(line, meeting, note.check, note.value);
    }
  }
  tidy(entry);
}

bool Meetings::withdraw(uint64_t call) {
  const auto [entry, meeting, last] = pending_.at(call);
  if (!entry || meeting->second.came == size_) return false;
  auto& [key, line] = *entry;
  notes.push_back({KeyNote::kAbandoned, key, line.came[rank_] - 1 - meeting->first, 0, static_cast<uint64_t>(rank_)});
  abandon(line, meeting, rank_);
  tidy(*entry);
  return true;
}

void Meetings::retire(const std::string& key) {
  Entry& entry = line_of(key);
  notes.push_back({KeyNote::kRetired, key});
  close_line(entry.second, rank_);
  tidy(entry);
}

std::vector<int> Meetings::missing(uint64_t call) const {
  std::vector<int> ranks;
  const auto found = pending_.find(call);
  for (int rank = 0; found != pending_.end() && rank < size_; ++rank) {
    if (found->second.awaits(rank)) ranks.push_back(rank);
  }
  return ranks;
}

bool Meetings::awaits(int peer) const {
  return std::ranges::any_of(pending_, [&](const auto& each) { return each.second.awaits(peer); });
}

void Meetings::reset() {
  notes.clear();
  outcomes.clear();
  idle_.clear();
  lines_.clear();
  pending_.clear();
  order_ = {};
}

Meetings::Entry& Meetings::line_of(const std::string& key) {
  const auto [found, is_new] = lines_.try_emplace(key);
  if (is_new) found->second.came.resize(size_);
  return *found;
}

// Gives the meeting, unless it has been abandoned.
Meetings::Open Meetings::arrive(int rank, Line& line, uint64_t signature) {
  arrivals_.resize(size_);
  const uint64_t number = line.came[rank]++, arrival = ++arrivals_[rank];
  ++line.total;
  if (number >= line.most && line.most++ < line.retired_at) line.open.emplace_hint(line.open.end(), number, Meeting{});
  const Open found = line.open.find(number);
  if (found == line.open.end()) return found;
  Meeting& meeting = found->second;
  if (!meeting.came++) meeting.signature = signature;
  if (signature != meeting.signature) {
    meeting.signatures.resize(size_, meeting.signature);
    meeting.signatures[rank] = signature;
  }
  meeting.last = rank;
  meeting.fingerprint += scramble(arrival * size_ + rank);
  return found;
}

void Meetings::propose_if_all_came(Entry& entry, Open found) {
  auto& [key, line] = entry;
  const Meeting& meeting = found->second;
  if (meeting.came < size_) return;
  const uint64_t time = order_.propose(meeting.call, meeting.fingerprint);
  const uint64_t back = line.came[rank_] - 1 - found->first;
  notes.push_back({KeyNote::kProposed, key, back, meeting.fingerprint, time});
  count_proposal(line, found, meeting.fingerprint, time);
}

void Meetings::count_proposal(Line& line, Open found, uint64_t fingerprint, uint64_t time) {
  Meeting& meeting = found->second;
  if (!meeting.proposed++) meeting.agreed = fingerprint;
  if (fingerprint != meeting.agreed) {
    throw std::runtime_error("it cannot tell which calls pair up, since a key came back long after it was abandoned");
  }
  meeting.time = std::max(meeting.time, time);
  if (meeting.proposed < size_) return;
  if (meeting.came < size_) throw ProtocolError("a peer proposed twice");
  if (!meeting.signatures.empty()) throw KeyedMismatch{meeting.call, meeting.signatures};  // now that none can withdraw
  pending_.at(meeting.call) = {nullptr, {}, meeting.last};
  report_due(order_.decide(meeting.call, meeting.time));
  line.open.erase(found);
}

void Meetings::abandon(Line& line, Open found, int quitter) {
  const uint64_t number = found->first, call = found->second.call;
  line.open.erase(found);
  line.quitter = quitter;
  if (!pending_.erase(call)) return;
  report_abandoned(call, line, number);
  report_due(order_.withdraw(call));
}

void Meetings::close_line(Line& line, int rank) {
  line.retired_at = std::min(line.retired_at, line.came[rank]);
  line.quitter = rank;
  for (Open next = line.open.lower_bound(line.retired_at); next != line.open.end();) abandon(line, next++, rank);
}

void Meetings::report_abandoned(uint64_t call, const Line& line, uint64_t number) {
  outcomes.push_back({call, number < line.retired_at ? Outcome::kAbandoned : Outcome::kRetired, line.quitter});
}

void Meetings::report_due(const std::vector<uint64_t>& calls) {
  for (const uint64_t call : calls) outcomes.push_back({call, Outcome::kDue, pending_.extract(call).mapped().last});
}

// Drops a line that says nothing any more. Of those that only remember what was abandoned, it keeps the latest.
void Meetings::tidy(Entry& entry) {
  auto& [key, line] = entry;
  if (std::exchange(line.is_idle, false)) idle_.erase(line.place);
  if (!line.open.empty()) return;
  if (line.total == line.most * size_ && line.retired_at == UINT64_MAX) return void(lines_.erase(lines_.find(key)));
  line.is_idle = true;
  line.place = idle_.insert(idle_.end(), &key);
  if (idle_.size() <= abandoned_kept_) return;
  const auto oldest = lines_.find(*idle_.front());
  idle_.pop_front();
  lines_.erase(oldest);
}

}  // namespace aiocoll
