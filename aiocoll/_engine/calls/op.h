// One call in flight.
#pragma once

#include <map>

#include "base/memory.h"
#include "calls/call.h"
#include "control/wire.h"

namespace aiocoll {

constexpr size_t kMaxObject = 256 << 20;

using Blobs = std::map<size_t, Bytes>;

class Completion;
class EventQueue;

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

// As another rank is told of it. `record` may be null.
inline CallInfo describe(const Record* record) {
  if (!record) return {};
  const auto& [seq, peer, label, site, started, ended, failed] = *record;
  return {seq, label->signature, peer, label->summary, site.file ? *site.file : "", site.line, now() - started};
}

// Names a message that has come. Those of one tag sort by age.
struct Envelope {
  uint64_t tag = 0, time = 0;
  int32_t sender = 0;
  uint64_t number = 0;  // its place in the order of arrival
  auto operator<=>(const Envelope&) const = default;
};

// What befalls an op between its start and its end.
struct Progress {
  uint64_t launch_time = 0;  // if ordered: the latest that this rank knows to be proposed
  bool held = false;         // a collective that has its place in the order, and waits for its input
  bool ready = false;        // offloaded, matched, and handed to its backend
  bool released = false;     // ready, and its backend has finished
  bool at_fault = false;     // giving it up is what broke the group
  bool announced = false;    // it ends through its completion even if it succeeds on the spot
  bool reported = false;     // a probe has reported this receive's message
  bool returning = false;    // a receive that was given up after it had begun, and now puts its message back
  bool expired = false;      // it was given up for its timeout
  Envelope message;          // that a receive has been matched with, or that a probe reports
  uint64_t offer = 0;        // by which a receive's message comes, until all of it has
};

// Python keeps the arrays alive until the op's completion has ended.
struct Op : Record, Progress {
  uint64_t id;
  std::shared_ptr<const Call> call;
  Memory in, out;
  bool in_place = false;
  bool snapshot = false;  // the input overlaps the output, so it is copied aside first
  Seconds timeout;
  std::shared_ptr<Completion> completion;
  std::shared_ptr<EventQueue> backend;  // if offloaded: where it goes once it is ready
  Blobs blobs;

  // Readies one that succeeded on the spot for the next call. That allocates nothing, and seldom counts a reference.
  void renew() {
    static_cast<Progress&>(*this) = {};
    seq = 0;
    ended = kNever;
    in.clear();
    out.clear();
  }
  void propose();
  void add_blob(size_t number, size_t size) {
    if (call->cargo != Call::kState && size > kMaxObject) throw ProtocolError("an object is too large");
    blobs.emplace(number, call->cargo == Call::kState ? Bytes::for_arrays(size) : Bytes(size));
  }
  const Memory& input() const { return in_place ? out : in; }
  // Of a send, or of a receive that has been matched.
  size_t message_size() const { return call->into_blob() ? blobs.at(0).size() : payload().size(); }
  Region message_part(size_t offset, size_t size) const {
    return call->into_blob() ? Region{blobs.at(0).data() + offset, size} : Region::of(payload(), offset, size);
  }

 private:
  const Memory& payload() const { return call->kind == Call::kSend ? input() : out; }
};

}  // namespace aiocoll
