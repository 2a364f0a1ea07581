// One call in flight, and the port through which its end reaches Python.
#pragma once

#include <condition_variable>
#include <map>

#include "call.h"
#include "memory.h"

namespace aiocoll {

using Blobs = std::map<size_t, Bytes>;

struct Event {
  enum Kind {
    // These end an op, or for kClosed a group.
    kDone,
    kFailed,
    kWithdrawn,
    kExpired,
    kClosed,
    // These do not.
    kReady,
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
};

// Any thread may push. One reader takes events, woken through a descriptor or by waiting.
class Port {
 public:
  int fd();
  void close();
  void push(Event event);
  std::vector<Event> take(Seconds wait);

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Event> events_;
  Fd bell_;
};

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
  Blobs blobs;
  bool ready = false;     // held, matched, and now with its backend
  bool released = false;  // held, and its backend has finished

  const Memory& input() const { return in_place ? out : in; }
};

}  // namespace aiocoll
