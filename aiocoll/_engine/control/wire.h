// What the engines of a group tell each other beside data, and how that is written. Numbers are little-endian.
#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "base/base.h"

namespace aiocoll {

static_assert(std::endian::native == std::endian::little);

enum class Frame : uint8_t {
  // These four will be said again, so a peer that is not reading needs none of them.
  kHeartbeat,  // the channel's own; all the others are a group's
  kWake,
  kStatus,
  kStalled,  // names the collective in which the sender waits, so that a mismatch shows
  kGreeting,
  kFormed,
  kLink,      // asks for a connection; within this process, it brings one
  kFile,      // brings shared memory
  kLinkDown,  // with an errno
  kQuery,
  kAnswer,
  kFault,
  kReport,
  kGoodbye,
  kHangUp,
  kNote,
  kSent,
  kReceived
};

// How a control channel fares. Only kDead is final, and certain.
enum class Contact : uint8_t { kHeard, kQuiet, kSilent, kRefused, kDead };

// Whether a peer is still in one group. From kLeft on it is gone, for good.
enum class Presence : uint8_t { kPresent, kUnanswered, kLeft, kDead, kSilent, kRefused, kUnlinked, kExcluded };

// One line of a report: a rank that the reporter does not hear, or counts as gone.
struct Sighting {
  int32_t rank = 0;
  Presence presence = Presence::kPresent;
  int32_t other_end = -1;  // for kUnlinked: of the link that failed
  void fields(auto&& visit) { visit(rank, presence, other_end); }
};

// Names a connection, or a file, among those that a group has between two ranks.
struct LinkId {
  uint8_t purpose = 0, strand = 0;
  void fields(auto&& visit) { visit(purpose, strand); }
};

// A call as another rank is told of it. An empty summary means that there is none.
struct CallInfo {
  uint64_t seq = 0, signature = 0;
  int32_t peer = -1;
  std::string summary, file;
  int32_t line = 0;
  Seconds age = 0;
  std::string key;
  void fields(auto&& visit) { visit(seq, signature, peer, summary, file, line, age, key); }
};

struct Status {
  int32_t rank = 0;
  Presence presence = Presence::kPresent;
  Seconds silence = 0;
  uint64_t called = 0, finished = 0;
  CallInfo last, current, asked;
  std::vector<int32_t> waits_for;
  int32_t other_end = -1;      // as in a Sighting
  std::vector<int32_t> alike;  // in a fault: the first and last of each run of further ranks that this one stands for
  void fields(auto&& visit) {
    visit(rank, presence, silence, called, finished, last, current, asked, waits_for, other_end, alike);
  }
};

// Why a group broke. Python puts it into words.
struct Fault {
  enum Kind : uint8_t { kTimeout, kCancel, kMismatch, kLost, kLink, kAbort };
  Kind kind = kAbort;
  int32_t origin = 0;  // who saw it
  CallInfo call;
  Seconds timeout = 0;
  std::string reason;
  std::vector<Status> statuses;
  void fields(auto&& visit) { visit(kind, origin, call, timeout, reason, statuses); }
};

// Names a collective by its number or, with 0, a send or a keyed call by its signature.
struct CallId {
  uint64_t seq = 0, signature = 0;
  void fields(auto&& visit) { visit(seq, signature); }
};

// Asks a peer for its side of a call. One whose `fingerprint` is the same gives an empty answer.
struct Query {
  CallId call;
  uint64_t fingerprint = 0;
  void fields(auto&& visit) { visit(call, fingerprint); }
};

struct Goodbye {
  CallId last;
  uint64_t finished = 0, finished_keyed = 0;
  uint64_t messages = 0, key_notes = 0;  // that it has sent to this peer
  void fields(auto&& visit) { visit(last, finished, finished_keyed, messages, key_notes); }
};

class Writer {
 public:
  void operator()(auto&... values) { (put(values), ...); }
  std::string bytes;

 private:
  template <class T>
  void put(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (requires { value.size(); }) {
      uint32_t count = value.size();
      put(count);
      for (auto& item : value) put(item);
    } else {
      value.fields(*this);
    }
  }
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}
  void operator()(auto&... values) { (get(values), ...); }

 private:
  template <class T>
  void get(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      if (rest_.size() < sizeof value) throw ProtocolError("a frame is cut short");
      std::memcpy(&value, rest_.data(), sizeof value);
      rest_.remove_prefix(sizeof value);
    } else if constexpr (requires { value.size(); }) {
      uint32_t count;
      get(count);
      // One at a time, so that a false count cannot allocate more than the frame holds.
      while (count--) {
        value.push_back({});
        get(value.back());
      }
    } else {
      value.fields(*this);
    }
  }
  std::string_view rest_;
};

template <class T>
std::string encode(T value) {
  Writer writer;
  writer.bytes.reserve(64);
  writer(value);
  return std::move(writer.bytes);
}

template <class T>
T decode(std::string_view bytes) {
  T value;
  Reader{bytes}(value);
  return value;
}

}  // namespace aiocoll
