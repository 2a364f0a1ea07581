// One call in flight.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>

#include "base/memory.h"
#include "calls/call.h"
#include "control/wire.h"

namespace aiocoll {

constexpr size_t kMaxObject = 256 << 20;
// Handing a call to the engine's thread and hearing back costs two wake-ups, which only a larger one repays.
constexpr size_t kBulkBytes = 4 << 20;
// Arrays up to this size are copied aside, if their caller gives up a call that must go on.
constexpr size_t kMostCopied = 64 << 20;

using Blobs = std::map<size_t, Bytes>;

class Completion;
class BackendQueue;

// A place in the program that makes calls. What it did after the last ones is the best guess of what it will do next.
struct Site {
  std::string file;
  int line = 0;
  std::atomic<bool> waits_soon = true;   // after other calls perhaps, but with no long work between
  std::atomic<int> waited_directly = 0;  // how many times running, with no other call between
};

// What is remembered of a call, during it and after.
struct Record {
  uint64_t seq = 0;  // from 1; 0 for a send, a receive or a keyed call
  int peer = -1;
  std::shared_ptr<const Label> label;
  std::shared_ptr<Site> site;
  Seconds started = 0, ended = kNever;
  bool failed = false;

  // The rest is for a keyed call.
  std::string key;  // a number's digits, or a quote and then a string
  uint64_t key_hash = 0;
  std::vector<int> late;  // the ranks that have not come; once all have, the last
  Seconds met = kNever;   // when that was

  bool keyed() const { return !key.empty(); }
  uint64_t signature() const { return label->signature ^ key_hash; }
};

// Describes a call as another rank is told of it. `record` may be null.
CallInfo describe(const Record* record);

// Names a message that has come. Those of one tag sort by age.
struct Envelope {
  uint64_t tag = 0, time = 0;
  int32_t sender = 0;
  uint64_t number = 0;  // its place in the order of arrival
  auto operator<=>(const Envelope&) const = default;
};

// What befalls an op between its start and its end.
struct Progress {
  enum class Phase : uint8_t {
    kHeld,  // a collective that has its place in the order, and waits for its input
    kWithEngine,
    kWithBackend,  // offloaded, matched, and handed over
    kReleased,     // its backend has finished with it
  };
  enum class GivenUp : uint8_t {
    kNo,
    kCancelled,   // a receive or a probe that now puts its message back, or a keyed call that the peers need
    kTimedOut,    // likewise
    kBrokeGroup,  // any other op
  };
  Phase phase = Phase::kWithEngine;
  GivenUp given_up = GivenUp::kNo;
  bool is_detached = false;  // from its caller, and from that one's arrays
  bool key_was_retired = false, is_on_last_deadline = false;
  bool left_running = false;  // while its caller does other work
  bool reported = false;      // a probe has reported its message
  uint64_t place = 0;         // in its lane, from 1. A keyed call has none until its turn has been agreed.
  int quitter = -1;           // the rank that abandoned a keyed call
  uint64_t launch_time = 0;   // if ordered: the latest that this rank knows to be proposed
  Envelope message;           // that a receive has been matched with, or that a probe reports
  uint64_t offer = 0;         // by which that message comes, until all of it has
  Seconds left_at = kNever;   // by the caller that started it, until someone comes to move it on
  size_t blob_bytes = 0;

  bool handed_over() const { return phase >= Phase::kWithBackend; }
  bool is_unwanted() const { return given_up == GivenUp::kCancelled || given_up == GivenUp::kTimedOut; }
};

// Python keeps the arrays alive until the op's completion has ended.
struct Op : Record, Progress {
  uint64_t id;
  std::shared_ptr<const Call> call;
  Memory in, out;
  bool in_place = false;
  bool snapshot = false;  // the input overlaps the output, so it is copied aside first
  bool detaches = false;  // a send that is cancelled goes on, with a copy
  Seconds timeout;
  std::shared_ptr<Completion> completion;
  std::shared_ptr<BackendQueue> backend;  // if offloaded: where it goes once it is ready
  Blobs blobs;
  std::vector<uint64_t> counts;  // if it finds them. Its output is then its one blob.
  Bytes copy;                    // of its arrays, if it goes on without its caller

  // Readies one that succeeded on the spot for the next call. That allocates nothing, and seldom counts a reference.
  void renew();
  void set_key(std::string_view text);
  bool can_copy_arrays() const { return !backend && std::max(in.size(), out.size()) <= kMostCopied; }
  // Whether this rank gets anything from a collective, or only gives.
  bool receives() const;
  // Has it use copies of its arrays from now on.
  void copy_arrays();
  // Raises its launch time to this rank's proposal.
  void propose();
  void add_blob(size_t number, size_t size);
  bool is_bulk() const { return std::max({in.size(), out.size(), blob_bytes}) > kBulkBytes; }
  const Memory& input() const { return in_place ? out : in; }
  // Of a send, or of a receive that has been matched.
  size_t message_size() const { return call->into_blob() ? blobs.at(0).size() : payload().size(); }
  Region message_part(size_t offset, size_t size) const;

 private:
  const Memory& payload() const { return call->kind == Call::kSend ? input() : out; }
};

}  // namespace aiocoll
