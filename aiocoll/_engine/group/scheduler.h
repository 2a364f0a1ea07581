// The order of a group's calls. Collectives get a sequence number and run one after another; sends and receives go to
// the mailbox. An offloaded op is only matched here: it is then ready, and goes to its backend, which later releases
// it.
//
// It knows nothing of faults. What moves or compares calls may throw, and is run under Faults::guarded.
#pragma once

#include "calls/op_table.h"
#include "collectives/runner.h"
#include "messages/mailbox.h"
#include "offload/confirmations.h"

namespace aiocoll {

class Scheduler {
 public:
  Scheduler(OpTable& ops, Peers& peers, std::vector<Transports>& transports, Seconds latency);

  void add(Op& op);
  // The caller runs its own op for a bounded time, which for a small one is usually enough. It waits up to `spin` for
  // each step, as relax() does. Gives about the time at which it stopped.
  Seconds attempt(uint64_t id, Seconds spin, Seconds grace, Seconds began);
  // Both say whether anything moved.
  bool advance_collectives();
  bool advance_mail() { return mailbox_.busy() && mailbox_.advance(); }
  // Takes every array away from the links, for good.
  void halt();
  void close();

  void release(const Op& op) { confirmations_.release(op); }
  void hear_confirmation(int peer, Frame kind, std::string_view body) { confirmations_.hear(peer, kind, body); }
  void finish_confirmed();

  // Holds a peer's call against this rank's own of that number: now or, for compare(), when that is made.
  void compare(int peer, CallId call);
  void check_against_own(CallId call) const;

  // Called for each peer that stalled work waits for, with an errno if its link has failed. Returns true if it has
  // broken the group.
  using StallJudge = std::function<bool(int peer, Seconds stalled, int link_error)>;
  void note_stalls(bool collectives_moved, bool mail_moved);
  void check_stalls(Seconds time, Seconds peer_timeout, const StallJudge& judge);
  Seconds next_stall_check();

  void set_asleep(bool asleep);
  // The descriptors that tell when a wait is over, each once.
  std::vector<pollfd> watched() const;
  void forget(int peer);
  Links& links(Purpose purpose) { return purpose == kMail ? mail_links_ : collective_links_; }
  bool awaits_connection();

  bool busy() const { return mailbox_.busy() || next_collective(); }
  // Whether data is moving that is for the engine's thread alone.
  bool moves_bulk() const;
  Op* next_collective() const;
  const Op* first_collective() const { return queue_.empty() ? nullptr : queue_.front(); }
  const Record* find(CallId call) const;
  Status status(const Record* asked);
  Goodbye goodbye() const;
  Mailbox& mailbox() { return mailbox_; }
  const TrafficByTransport& traffic() const { return traffic_; }

 private:
  // Slows the checks on work that has stopped moving.
  struct Stall {
    Seconds since = kNever, next = kNever;
    void note(bool busy, bool moved, Seconds grace);
    bool due(Seconds time);
  };
  void complete(Op& op);
  void succeed(Op& op);

  OpTable& ops_;
  Peers& peers_;
  const Seconds usual_wait_;  // on a long link, a call that waits two round trips has not stalled
  TrafficByTransport traffic_;
  Links collective_links_, mail_links_;
  Runner runner_;
  Mailbox mailbox_;
  Confirmations confirmations_;
  std::deque<Op*> queue_;  // collectives, in order
  size_t ready_ = 0;       // how many at its front are with their backend
  uint64_t called_ = 0, finished_ = 0;
  std::map<int, CallId> early_;  // by peer: a call of its own that this rank has yet to make
  Stall collective_stall_, mail_stall_;
  bool halted_ = false;
};

}  // namespace aiocoll
