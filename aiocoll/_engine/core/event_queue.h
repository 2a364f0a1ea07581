// How the engine's news reaches Python: the ends of calls, calls that a backend may run, and what befalls a group.
#pragma once

#include <condition_variable>
#include <optional>

#include "core/launch_order.h"
#include "core/op.h"

namespace aiocoll {

struct Event {
  enum Kind {
    // These end an op, or for kClosed a group.
    kDone,
    kFailed,
    kWithdrawn,
    kExpired,
    kClosed,
    // The last that a backend's queue hears of an op, unless that is kWithdrawn.
    kReady,
    // These end nothing.
    kBroken,
    kNote,
    kGone,
  };
  Kind kind;
  uint64_t id;
  int peer = -1;
  Blobs blobs;
  // For kFailed, whether this op is what broke the group; for kGone, the peer's Presence.
  int detail = 0;
  std::unique_ptr<Op> receive;  // one that has succeeded, which can be undone until this event is taken

  static Event blank() { return {kNote, 0}; }  // for nobody: it only wakes the reader
};

// Any thread may push. One reader takes events, woken through a descriptor or by waiting.
class EventQueue {
 public:
  int fd();
  void close();
  void push(Event event);
  bool wait(Seconds time);
  std::vector<Event> take();
  // Takes back the event of a receive that has succeeded, if it is still here.
  std::optional<Event> recall(uint64_t id);

  // On a backend's queue. An op that is handed over arrives at once or, if it is ordered, in its turn.
  uint64_t propose(const Op& op);
  void hand_over(const Op& op);
  void withdraw(const Op& op);

 private:
  std::mutex order_mutex_;  // taken before the other
  LaunchOrder order_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Event> events_;
  std::map<uint64_t, size_t> receives_;  // where their events are
  Fd bell_;
};

}  // namespace aiocoll
