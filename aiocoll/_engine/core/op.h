// One call in flight, and the port through which its end reaches Python.
#pragma once

#include <condition_variable>
#include <map>
#include <optional>

#include "base/memory.h"
#include "core/call.h"
#include "core/launch_order.h"

namespace aiocoll {

using Blobs = std::map<size_t, Bytes>;

class Port;

struct Site {
  std::shared_ptr<const std::string> file;
  int line = 0;
};

// What is remembered of a call, during it and after.
struct Record {
  uint64_t seq = 0;  // from 1; 0 for a send or a receive
  int peer = -1;
  std::shared_ptr<const Label> label;
  Site site;
  Seconds started = 0, ended = kNever;
  bool failed = false;
};

// Python keeps the arrays alive until it has taken the op's last event.
struct Op : Record {
  uint64_t id;
  std::shared_ptr<const Call> call;
  Memory in, out;
  bool in_place = false;
  bool snapshot = false;  // the input overlaps the output, so it is copied aside first
  Seconds timeout;
  std::shared_ptr<Port> port;
  std::shared_ptr<Port> backend;  // if held: where it goes once it is ready
  uint64_t launch_time = 0;       // if ordered: the latest that this rank knows to be proposed
  Blobs blobs;
  bool ready = false;      // held, matched, and handed to its backend
  bool released = false;   // ready, and its backend has finished
  bool announced = false;  // an event tells of its end even if that comes on the spot
  uint64_t message = 0;    // for a receive that has been matched: its message's place among those from that peer
  bool returning = false;  // a receive that was cancelled too late, and now puts its message back

  void propose();
  const Memory& input() const { return in_place ? out : in; }
  // Of a send, or of a receive that has been matched.
  size_t message_size() const { return call->into_blob ? blobs.at(0).size() : payload().size(); }
  Region message_part(size_t offset, size_t size) const {
    return call->into_blob ? Region{blobs.at(0).data() + offset, size} : Region::of(payload(), offset, size);
  }

 private:
  const Memory& payload() const { return call->kind == Call::kSend ? input() : out; }
};

struct Event {
  enum Kind {
    // These end an op, or for kClosed a group.
    kDone,
    kFailed,
    kWithdrawn,
    kExpired,
    kClosed,
    // The last that a backend's port hears of an op, unless that is kWithdrawn.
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
class Port {
 public:
  int fd();
  void close();
  void push(Event event);
  bool wait(Seconds time);
  std::vector<Event> take();
  // Takes back the event of a receive that has succeeded, if it is still here.
  std::optional<Event> recall(uint64_t id);

  // On a backend's port. An op that is handed over arrives at once or, if it is ordered, in its turn.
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
