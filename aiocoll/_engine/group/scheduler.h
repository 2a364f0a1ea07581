// The order of a group's calls. Collectives get a sequence number and run one after another. Keyed ones first meet,
// and then do so in a lane of their own. Sends and receives go to the mailbox. An offloaded op is only matched here: it
// is then ready, and goes to its backend, which later releases it.
//
// It knows nothing of faults. What moves or compares calls may throw, and is run under Faults::guarded.
#pragma once

#include "calls/op_table.h"
#include "collectives/announcer.h"
#include "collectives/lane.h"
#include "messages/mailbox.h"
#include "offload/confirmations.h"
#include "offload/confirmer.h"

namespace aiocoll {

class Scheduler {
 public:
  Scheduler(OpTable& ops, Peers& peers, std::vector<Transports>& transports, Seconds latency);

  // Throws std::length_error if too many like it are pending.
  void check_room(const Op& op) const;
  void add(Op& op);
  // The caller runs its own op for a bounded time, which for a small one is usually enough. It waits up to `spin` for
  // each step, as relax() does. Gives about the time at which it stopped.
  Seconds attempt(uint64_t id, Seconds spin, Seconds grace, Seconds began);
  // All four say whether anything moved.
  bool advance_collectives() { return advance(in_order_, kCollectives); }
  bool advance_keyed();
  bool advance_mail() { return mailbox_.busy() && mailbox_.advance(); }
  bool advance_confirmations();
  // Takes every array away from the links, for good.
  void halt();
  void close();

  // These two end an op that has been given up, and say whether they could: a keyed one to which some rank has not
  // come, and any that can go on without its arrays.
  bool withdraw(Op& op);
  bool detach(Op& op);
  // For a keyed op whose caller will never have the result that the other ranks get.
  void retire_key(const Op& op);
  // Withdraws the keyed ops to which some rank has not come.
  void withdraw_unmet();
  // Brings the `late` of those ops up to date.
  void note_missing();
  bool has_unsent_notes() const { return announcer_.has_unsent(); }

  void release(const Op& op);
  void hear_confirmation(int peer, Frame kind);
  bool awaits_confirmations() const { return confirmer_.busy(); }

  // Holds a peer's call against this rank's own of that number: now or, for compare(), when that is made.
  void compare(int peer, CallId call);
  void check_against_own(CallId call) const;

  // Called for each peer that stalled work waits for, with an errno if its link has failed. Returns true if it has
  // broken the group.
  using StallJudge = std::function<bool(int peer, Seconds stalled, int link_error)>;
  void note_stalls(bool collectives_moved, bool keyed_moved, bool mail_moved, bool confirmations_moved);
  void check_stalls(Seconds time, Seconds peer_timeout, const StallJudge& judge);
  Seconds next_stall_check();

  void set_asleep(bool asleep);
  // The descriptors that tell when a wait is over, each once.
  std::vector<pollfd> watched() const;
  Links& links(Purpose purpose) { return links_[purpose]; }
  bool awaits_connection();
  // Has all that this peer has sent read, though no call may be waiting for it.
  void make_room_for(int peer);

  Goodbye goodbye(int peer) const;
  // Notes that a peer has left. What it has sent is still read, until it is `drained`.
  void on_goodbye(int peer, const Goodbye& goodbye);
  bool drained(int peer) const { return mailbox_.drained(peer) && announcer_.drained(peer); }
  // Whether some call cannot end without a peer that has left.
  bool needs(int peer, const Goodbye& goodbye) const;

  bool busy() const { return mailbox_.busy() || in_order_.next() || has_keyed_work() || confirmer_.busy(); }
  bool has_keyed_work() const { return announcer_.busy() || keyed_.next(); }
  // Whether data is moving that is for the engine's thread alone.
  bool moves_bulk() const;
  Op* next_collective() const { return in_order_.next(); }
  const Op* first_collective() const { return in_order_.first(); }
  const Record* find(CallId call) const;
  Status status(const Record* asked);
  Mailbox& mailbox() { return mailbox_; }
  const TrafficByTransport& traffic() const { return traffic_; }

 private:
  // Slows the checks on work that has stopped moving.
  struct Stall {
    Seconds since = kNever, next = kNever;
    void note(bool busy, bool moved, Seconds grace);
    bool due(Seconds time);
  };
  Lane& lane_of(const Op& op) { return op.keyed() ? keyed_ : in_order_; }
  bool advance(Lane& lane, Purpose purpose);
  bool is_under_way(Purpose purpose) const;
  const std::vector<Wait>& waits(Purpose purpose) const;
  std::vector<int> awaited_by(const Op& op);
  void take_outcomes();
  void finish_confirmed_messages();
  void complete(Op& op);
  void finish(Op& op, Completion::State state);

  OpTable& ops_;
  Peers& peers_;
  const Seconds usual_wait_;  // on a long link, a call that waits two round trips has not stalled
  TrafficByTransport traffic_;
  std::array<Links, kPurposes> links_;
  Lane in_order_, keyed_;
  Meetings meetings_;
  Announcer announcer_;
  Mailbox mailbox_;
  Confirmations confirmations_;
  Confirmer confirmer_;
  std::map<int, CallId> early_;  // by peer: a call of its own that this rank has yet to make
  std::array<Stall, kPurposes> stalls_;
  bool halted_ = false;
};

}  // namespace aiocoll
