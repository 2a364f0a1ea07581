// One rank of one group: its calls in order (group.cpp), those that a backend runs (group_held.cpp), the one abort path
// (group_faults.cpp), and what it hears from its peers (group_peers.cpp). Every public method takes the lock, which
// guards every field but the two atomics.
#pragma once

#include <list>

#include "core/channel.h"
#include "core/mailbox.h"
#include "core/runner.h"
#include "core/watermark.h"

namespace aiocoll {

class Engine;

// The descriptors that lead to one peer: `file` if it shares memory with this rank, else `data`.
struct Connection {
  int peer;
  Fd control, data[kPurposes], file;
  size_t slot;
};

struct GroupOptions {
  int rank, size;
  Fd file;
  size_t slot, slots;
  Seconds peer_timeout, heartbeat;
  Seconds spin;  // how long to look for a peer's answer before sleeping
};

struct Counters : Traffic {
  uint64_t started = 0, completed = 0, failed = 0, pending = 0;
  Seconds busy = 0;
};

class Group {
 public:
  Group(Engine& engine, uint64_t id, std::shared_ptr<Port> port, GroupOptions options, std::vector<Connection> peers);

  // From any thread. start() says whether the op succeeded on the spot, in which case no event follows.
  bool start(std::unique_ptr<Op> op);
  // `port` is the op's, where it may have left an event.
  void cancel(uint64_t id, const std::shared_ptr<Port>& port);
  void reject(uint64_t id);
  void release(const std::vector<uint64_t>& ids);
  void release_all();
  void rematch(const Call& receive);
  void abort(std::string reason);
  void post_note(int peer, std::string_view note);
  void exclude(int peer);
  void close(Seconds patience);
  void flag_faults_at(volatile int* flag);
  bool is_working();
  std::shared_ptr<const Fault> fault();
  std::vector<Status> survey();
  std::vector<Record> history();
  Counters counters();

  // From the engine's thread. The first two say whether anything moved.
  bool service(Seconds time);
  bool prepare_to_sleep(std::vector<pollfd>& fds);
  void on_readable(int peer);
  bool busy() const { return busy_.load(); }
  Seconds next_timer() const { return next_timer_.load(); }
  bool closed() const { return next_timer() == kNever; }

  const uint64_t id;
  const int rank, size;
  const Seconds spin;

 private:
  enum class State { kOpen, kClosing, kLeaving, kClosed };
  // Held messages in one direction: how many the peer has confirmed that have not ended, and those that wait for that.
  struct Messages {
    uint64_t confirmed = 0;
    std::list<uint64_t> released;
  };
  struct Peer {
    Channel channel;
    std::unique_ptr<SharedFile> file;
    Status status;           // the last that it sent
    Seconds heard = kNever;  // silence counts only once its engine has spoken
    CallId probe;            // a call of its own that this rank has yet to make
    bool asked = false;
    Messages sends, receives;
  };
  // Takes the lock for a caller, and afterwards has the engine look at what changed.
  struct Visit {
    explicit Visit(Group& group);
    ~Visit();
    Group& group;
  };
  // Slows the checks on work that has stopped moving.
  struct Stall {
    Seconds since = kNever, next = kNever;
    void note(bool busy, bool moved);
    bool due(Seconds time);
  };

  // group.cpp
  template <class Action>
  bool guarded(Action action);
  void attempt(const Op& op, Seconds started);
  bool pump();
  Op* next_collective() const;
  bool pump_collectives();
  void complete(Op& op);
  void succeed(Op& op);
  void put_back(Op& receive);
  void expire(uint64_t id);
  void record(Op& op, Event::Kind kind);
  void end(Op& op, Event::Kind kind);
  const Record* find(CallId call) const;
  const Record* latest() const;
  void run_timers(Seconds time);
  void publish();

  // group_held.cpp
  void hand_over(Op& op);
  void confirm_collectives();
  void release_message(Op& op);
  void confirm_messages(Messages& messages);

  // group_faults.cpp
  bool working() const { return !fault_ && state_ < State::kLeaving; }
  CallNote describe(const Record* record) const;
  Status own_status(const Record* asked);
  Status status_of(int peer);
  void give_up(Op& op, Fault::Kind kind);
  void mismatch(CallId call, const Record* own, int peer);
  void finish_what_has_come();
  void break_for(int peer, int origin);
  void break_with(std::string reason);
  void diagnose(Fault fault, CallId call, int peer);
  void halt(Fault fault);
  void conclude();
  void settle();

  // group_peers.cpp
  void post(int peer, Frame kind, std::string_view body = {});
  void flush(Seconds time);
  void tell_all(Frame kind, std::string_view body);
  void read_from(int peer);
  void on_frame(int peer, Frame kind, std::string_view body);
  void on_expulsion(int from, Expulsion expulsion);
  void compare(int peer, CallId call);
  void check_against_own(CallId call);
  void lose(int peer, Presence presence, int origin);
  void check_leavers();
  void check_stalls(Seconds time);
  void beat(Seconds time);
  void advance_close(Seconds time);

  FairLock lock_;
  std::atomic<bool> busy_{false};
  std::atomic<Seconds> next_timer_{0};

  Engine& engine_;
  const std::shared_ptr<Port> port_;
  const Seconds peer_timeout_, heartbeat_;
  std::unique_ptr<SharedFile> file_;
  std::vector<Peer> peers_;
  Counters counters_;
  Links collective_links_, mail_links_;
  Runner runner_;
  Mailbox mailbox_;

  std::map<uint64_t, std::unique_ptr<Op>> live_;
  std::deque<Op*> queue_;  // collectives, in order
  size_t held_ = 0;        // how many at its front are ready
  Watermark confirmed_;    // the last collective that every rank's backend has released
  std::set<std::pair<Seconds, uint64_t>> deadlines_;
  std::vector<Record> history_;  // a ring
  size_t recorded_ = 0;
  uint64_t called_ = 0, finished_ = 0;
  uint64_t attempting_ = 0;  // the op that its caller is running, until that succeeds
  // A caller waited in vain for mail, and none that was waited for has moved since: the next would fare no better.
  bool mail_is_slow_ = false;
  size_t probes_kept_ = 0;
  std::vector<int> leavers_;
  Stall collective_stall_, mail_stall_;

  std::shared_ptr<Fault> fault_;
  volatile int* fault_flag_ = nullptr;  // in memory that a GPU reads
  uint64_t op_at_fault_ = 0;
  bool fault_told_ = false;
  std::optional<Presence> expelled_;
  Seconds diagnosis_ends_ = kNever;
  size_t unanswered_ = 0;

  State state_ = State::kOpen;
  Seconds close_by_ = kNever, next_beat_ = 0, next_flush_ = kNever;
};

}  // namespace aiocoll
