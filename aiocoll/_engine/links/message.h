// What every link carries: a header, then one segment.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aiocoll {

constexpr size_t kMaxSegment = 1 << 20;

struct Header {
  uint64_t id;         // a collective's place in its lane, a tag, or a KeyNote's value
  uint64_t signature;  // hash of all that the ranks must agree on
  uint64_t total;      // bytes in the whole block
  uint32_t size;       // of the segment, whose bytes follow unless it has been written back
  uint32_t kind;       // the mailbox's kind of message; in a collective, its Form
  union {
    uint64_t sent_at;      // of an eager message or an offer, by the wall clock
    uint64_t launch_time;  // of an acceptance or of data, for a GPU's message
  };
};

}  // namespace aiocoll
