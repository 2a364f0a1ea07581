// Probes, and the messages that wait to be reported to one, by tag and then by age. Guarded by the group's lock.
//
// Links are read only while some call wants them, so the order of reading says nothing of a message's age, and its
// sender's clock must. That clock is believed only between the last report and now, which bounds what a wrong one does.
#pragma once

#include <algorithm>
#include <functional>
#include <set>

#include "calls/op.h"

namespace aiocoll {

inline uint64_t wall_time() { return std::chrono::system_clock::now().time_since_epoch().count(); }

class Probes {
 public:
  bool pending() const { return !posted_.empty(); }
  uint64_t clamp_sent_at(uint64_t sent_at) const { return std::max(swept_at_, std::min(sent_at, wall_time())); }

  void add(Op& probe);
  bool withdraw(const Op& probe) { return posted_.erase({probe.call->tag, probe.id}); }

  // Notes a message that no receive has taken.
  void on_waiting(const Envelope& message);
  // Notes that a receive has taken a message, and says whether that had been reported.
  bool on_taken(const Envelope& message) { return !unreported_.erase(message); }

  // Undoes a probe's report. The message may meanwhile be with a receive, which may yet put it back.
  void take_back(const Envelope& message, bool waits);
  // Notes that a receive has returned its message.
  void on_put_back(const Envelope& message, bool reported);
  // Has the next report() consider this tag.
  void look_again(uint64_t tag);
  // Completes the probes that have an answer, and says whether any had. Every link must have been read to its end.
  bool report(const std::function<bool(const Envelope&)>& has_receive, const std::function<void(Op&)>& complete);

 private:
  std::map<std::pair<uint64_t, uint64_t>, Op*> posted_;  // by tag and id
  std::set<Envelope> unreported_, taken_back_;
  std::set<uint64_t> due_;  // tags for which a probe may now have an answer
  uint64_t swept_at_ = 0;
};

}  // namespace aiocoll
