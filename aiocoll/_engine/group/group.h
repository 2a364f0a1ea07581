// One rank of one group. It takes the lock, hands each request, frame and timer to the part whose job it is, and
// closes. Each part uses only those declared before it. Every public method takes the lock, which guards all the parts
// and every field but the atomics.
//
// Calls move in whichever thread holds the lock. Waking the engine's thread takes far longer than a small call, so a
// caller that is about to wait takes a lease instead, and polls. The engine's thread leaves the calls alone while the
// lease is renewed, and takes over when it ends or runs out.
#pragma once

#include <atomic>

#include "group/failure_detector.h"
#include "group/formation.h"
#include "group/pacing.h"

namespace aiocoll {

struct GroupOptions {
  uint64_t key;  // names the group on the wire
  int rank;
  std::vector<std::shared_ptr<Channel>> channels;  // by rank
  std::vector<Transports> transports;
  std::string greeting;
  Seconds peer_timeout, heartbeat;
  Pacing pacing;
  Seconds latency;  // to the farthest peer
  std::shared_ptr<Poller> poller;
};

// A group takes no more calls, and has started nothing of this one.
struct Closed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What the thread that starts a call will do next.
struct Caller {
  bool waits;     // it is likely to poll at once
  bool may_spin;  // so it may as well do that within the start
  bool has_loop;  // which polls in its next turn, even if the call ends on the spot
};

enum class Polled {
  kOneEnded,
  kNotYet,
  kNoMore,  // polling is not worthwhile, and the engine's thread has whatever is left
};

class Group {
 public:
  static constexpr Seconds kLease = 2e-3;

  Group(uint64_t id, std::shared_ptr<GroupEventQueue> events, GroupOptions options);

  // From any thread; native.pyi says what each does. An op that succeeds on the spot may be given back.
  std::unique_ptr<Op> start(std::unique_ptr<Op> op, Caller caller);
  // Moves calls until one ends, nothing has moved for `idle`, or it is time to `stop`.
  Polled poll(Seconds idle, Seconds stop);
  void end_lease();
  // Notes that a caller has come to wait for a call that polling cannot move.
  void note_visit();
  void cancel(uint64_t id, const std::shared_ptr<Completion>& completion);
  void resume(uint64_t id);
  void reject(uint64_t id);
  void release(std::span<const uint64_t> ids, bool caller_waits);
  void release_all();
  void rematch(const Call& receive);
  std::map<int, uint64_t> seal(bool sealed);
  bool drain(const std::map<int, uint64_t>& sent);
  void inherit(Group& predecessor, const std::vector<int>& ranks);
  void close(Seconds timeout, Seconds linger);
  void post_note(const std::vector<int>& peers, std::string_view note);
  std::vector<std::shared_ptr<Channel>> channels();
  std::vector<Status> survey(const std::vector<int>& ranks);
  void abort(std::string reason);
  void expel(std::vector<Sighting> verdicts);
  std::vector<int> awaited();
  void flag_faults_at(volatile int* flag);
  size_t unreceived(int peer);
  bool working();
  std::shared_ptr<const Fault> fault();
  std::vector<Record> history(bool ended_too);
  std::pair<OpCounts, TrafficByTransport> counters();

  // From the engine's thread. The first says whether anything moved.
  bool service(Seconds time);
  // Has the group summoned once it needs that thread, and gives its next timer. Gives nothing if it needs it already.
  std::optional<Seconds> park();
  void begin();
  void beat();
  void on_message(const Channel& channel, Message message);
  void on_contact(Channel& channel, std::optional<int> reset);
  void on_shortage(int error);

  // These take no lock.
  bool busy() const { return busy_.load(); }
  bool needs_engine(Seconds time) const { return busy() && time >= leased_until(); }
  // Whether its last caller has left it for so long that it would have moved sooner in the engine's thread.
  bool is_neglected(Seconds time) const { return time - (leased_until() - kLease) > std::max(kSoon, pacing.hold); }
  Seconds leased_until() const { return leased_until_.load(); }
  Seconds moved_at() const { return moved_at_.load(std::memory_order_relaxed); }
  Seconds next_timer() const { return next_timer_.load(); }
  bool closed() const { return next_timer() == kClosed; }

  const uint64_t id, key;
  const int rank, size;
  const Pacing pacing;

 private:
  static constexpr Seconds kClosed = -1;
  enum class State { kOpen, kClosing, kLeaving, kClosed };
  // Takes the lock for a caller, and afterwards has the engine's thread look at what changed.
  struct CallerLock {
    explicit CallerLock(Group& group) : group(group) { group.lock_.lock(); }
    ~CallerLock();
    Group& group;
    std::optional<Seconds> lease = 0;  // until when, or nothing if the caller has left the pending calls as they were
  };
  enum class Alert { kNone, kWake, kSummon };
  Alert publish(bool stirred);
  void alert_engine(Alert alert);
  Seconds lease_after_start(uint64_t op_id, bool is_keyed, Seconds time);
  bool advance_calls();
  void note_movement(Seconds began, Seconds ended);
  void run_timers(Seconds time);
  void expire(Op& op);
  void after_news();
  void on_frame(int peer, Message& message);
  void attach(int peer, Message& message);
  bool is_settled() const { return ops_.empty() && !scheduler_.has_unsent_notes(); }
  bool may_leave() const { return state_ == State::kClosing && is_settled() && !faults_.diagnosing(); }
  void advance_close(Seconds time);

  FairLock lock_;
  std::atomic<bool> busy_{false};
  std::atomic<Seconds> next_timer_{kNever}, leased_until_{0};
  std::atomic<Seconds> moved_at_{0};  // or when a call last began to wait
  PollWindow poll_window_{pacing};
  std::optional<Seconds> parked_until_;
  const std::shared_ptr<Poller> poller_;
  const EventSink events_;
  State state_ = State::kOpen;
  Seconds close_by_ = kNever;     // when the present step of closing gives up
  Seconds withdraw_by_ = kNever;  // and when it gives up the keyed calls to which some rank has not come
  Seconds deliver_by_ = kNever;   // until when the peers may take to read what this rank has sent
  uint64_t told_of_ = 0;          // how many ops had ended when the peers last got this rank's status

  OpTable ops_;
  Peers peers_;
  Formation formation_;
  Scheduler scheduler_;
  Faults faults_;
  FailureDetector detector_;
};

}  // namespace aiocoll
