// A call without its data. Python prepares the part that calls of many sizes share, and it is never changed.
#pragma once

#include <memory>
#include <string>

#include "calls/plan.h"

namespace aiocoll {

struct Label {
  uint64_t signature = 0;
  std::string summary;  // for messages; only Python reads it
};

// All that may differ between two calls that share an outline and a plan.
struct Dimensions {
  static constexpr int64_t kVaries = -1;  // in a shape: the ranks' blocks differ along this axis
  std::vector<int64_t> shape, counts;     // on which the ranks must agree
  std::vector<int64_t> send_counts, recv_counts;
  uint64_t tag = 0, numel_in = 0, numel_out = 0;
  std::vector<size_t> sizes;  // for the plan's formulas
  size_t row_bytes = 0;       // for counts that the plan finds
};

struct Call {
  enum Kind { kCollective, kSend, kReceive, kProbe };
  // What it receives. Objects and states come in blobs, and only a state's may be of any size.
  enum Cargo { kArrays, kObject, kState };
  Kind kind;
  std::shared_ptr<const Label> outline;  // which says nothing of its dimensions
  std::shared_ptr<const Plan> plan;
  int peer = -1;  // for a send or a receive
  Cargo cargo = kArrays;
  // A backend moves the data: the engine only matches the call, then holds it under its deadline until told.
  bool offloaded = false;
  uint64_t offloaded_bytes = 0;  // which are only counted
  // Placed in its backend's launch order. A collective's last stage finds the latest time proposed.
  bool ordered = false;
  uint64_t stream = 0;  // names the group's collectives, or one pair's messages, alike on all ranks

  // The rest follows from its dimensions.
  std::shared_ptr<const Label> label;
  uint64_t tag = 0;
  Lengths lengths;
  std::unique_ptr<const Dimensions> known;  // only if the plan finds counts

  std::shared_ptr<const Call> with(const Dimensions& dimensions) const;
  bool into_blob() const { return kind == kReceive && cargo != kArrays; }
  // Whether its success can be undone, if it is cancelled before Python has heard of that.
  bool revocable() const { return kind == kProbe || (kind == kReceive && !offloaded); }
};

}  // namespace aiocoll
