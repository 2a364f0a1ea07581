// Probes, and the messages that wait to be reported to one, by tag and then by age. Guarded by the group's lock.
//
// Links are read only while some call wants them, so the order of reading says nothing of a message's age, and its
// sender's clock must. That clock is believed only between the last report and now, which bounds what a wrong one does.
#pragma once

#include <algorithm>
#include <set>

#include "calls/op.h"

namespace aiocoll {

inline uint64_t wall_time() { return std::chrono::system_clock::now().time_since_epoch().count(); }

class Probes {
 public:
  bool pending() const { return !posted_.empty(); }
  uint64_t believe(uint64_t sent_at) const { return std::max(swept_at_, std::min(sent_at, wall_time())); }

  void add(Op& probe) {
    posted_.emplace(std::pair(probe.call->tag, probe.id), &probe);
    look_again(probe.call->tag);
  }

  bool withdraw(const Op& probe) { return posted_.erase({probe.call->tag, probe.id}); }

  void on_waiting(const Envelope& message) {
    unreported_.insert(message);
    look_again(message.tag);
  }

  // Says whether the message had been reported.
  bool on_taken(const Envelope& message) { return !unreported_.erase(message); }

  // The message may meanwhile be with a receive, which may yet put it back.
  void take_back(const Envelope& message, bool waits) {
    if (waits) return on_waiting(message);
    taken_back_.insert(message);
  }
  void on_put_back(const Envelope& message, bool reported) {
    if (taken_back_.erase(message) || !reported) on_waiting(message);
  }

  void look_again(uint64_t tag) {
    if (pending()) due_.insert(tag);
  }

  // Once every link has been read to its end. Says whether any probe has its answer.
  bool report(auto has_receive, auto complete) {
    bool any = false;
    for (uint64_t tag : std::exchange(due_, {})) {
      auto probe = posted_.lower_bound({tag, 0});
      auto message = unreported_.lower_bound({tag});
      while (probe != posted_.end() && probe->first.first == tag && message != unreported_.end() &&
             message->tag == tag) {
        if (has_receive(*message)) {
          ++message;
          continue;
        }
        Op& op = *posted_.extract(probe++).mapped();
        op.message = unreported_.extract(message++).value();
        op.out.write(0, sizeof op.message.sender, reinterpret_cast<const char*>(&op.message.sender));
        complete(op);
        any = true;
      }
    }
    if (any) swept_at_ = wall_time();
    return any;
  }

 private:
  std::map<std::pair<uint64_t, uint64_t>, Op*> posted_;  // by tag and id
  std::set<Envelope> unreported_, taken_back_;
  std::set<uint64_t> due_;  // tags for which a probe may now have an answer
  uint64_t swept_at_ = 0;
};

}  // namespace aiocoll
