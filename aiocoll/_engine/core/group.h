// One rank of one group. It takes the lock, hands each request, frame and timer to the part whose job it is, and
// closes. Each part uses only those declared before it. Every public method takes the lock, which guards all the parts
// and every field but the two atomics.
#pragma once

#include <atomic>

#include "core/failure_detector.h"

namespace aiocoll {

struct GroupOptions {
  int rank;
  std::map<int, Socket> controls;  // each peer's control channel
  std::vector<Transports> transports;
  FailureDetector::Timing timing;
  Seconds spin;                // how long to look for a peer's answer before sleeping
  int epoll;                   // on which the engine's thread hears of the control channels, by Group::key
  std::function<void()> wake;  // that thread
};

class Group {
 public:
  Group(uint64_t id, std::shared_ptr<EventQueue> queue, GroupOptions options);
  static uint64_t key(uint64_t group, int peer) { return group << 16 | peer; }

  // From any thread; native.pyi says what each does. If no event is to follow, start() says when the op succeeded.
  Seconds start(std::unique_ptr<Op> op);
  void cancel(uint64_t id, const std::shared_ptr<EventQueue>& queue);
  void reject(uint64_t id);
  void release(const std::vector<uint64_t>& ids);
  void release_all();
  void rematch(const Call& receive);
  void close(Seconds patience);
  void post_note(int peer, std::string_view note);
  std::vector<Status> survey();
  // clang-format off
  void abort(std::string reason) { Visit visit(*this); faults_.break_with(std::move(reason)); }
  void exclude(int peer) { Visit visit(*this); detector_.lose(peer, Presence::kExcluded, rank); }
  void flag_faults_at(volatile int* flag) { std::lock_guard lock(lock_); faults_.flag_at(flag); }
  bool working() { std::lock_guard lock(lock_); return faults_.working(); }
  std::shared_ptr<const Fault> fault() { std::lock_guard lock(lock_); return faults_.fault(); }
  std::vector<Record> history() { std::lock_guard lock(lock_); return ops_.history(); }
  auto counters() { std::lock_guard lock(lock_); return std::pair(ops_.counts(), scheduler_.traffic()); }
  // clang-format on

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
  // Takes the lock for a caller, and afterwards has the engine look at what changed.
  struct Visit {
    explicit Visit(Group& group) : group(group) { group.lock_.lock(); }
    ~Visit();
    Group& group;
  };
  void publish();
  bool advance_calls();
  void run_timers(Seconds time);
  void expire(Op& op);
  void read_from(int peer);
  void on_frame(int peer, Frame kind, std::string_view body);
  bool may_leave() const { return state_ == State::kClosing && ops_.empty() && !faults_.diagnosing(); }
  void advance_close(Seconds time);

  FairLock lock_;
  std::atomic<bool> busy_{false};
  std::atomic<Seconds> next_timer_{0};
  const std::function<void()> wake_engine_;
  const std::shared_ptr<EventQueue> queue_;
  State state_ = State::kOpen;
  Seconds close_by_ = kNever;

  OpTable ops_;
  Peers peers_;
  Scheduler scheduler_;
  Faults faults_;
  FailureDetector detector_;
};

}  // namespace aiocoll
