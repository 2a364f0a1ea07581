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
  kWake,
  kHeartbeat,
  kProbe,
  kQuery,
  kAnswer,
  kFault,
  kExpel,
  kGoodbye,
  kNote,
  kConfirm,
  kSent,
  kReceived
};

enum class Presence : uint8_t { kPresent, kUnanswered, kLeft, kDead, kSilent, kExcluded };

// A call as another rank is told of it. An empty summary means that there is none.
struct CallInfo {
  uint64_t seq = 0, signature = 0;
  int32_t peer = -1;
  std::string summary, file;
  int32_t line = 0;
  Seconds age = 0;
  void fields(auto&& visit) { visit(seq, signature, peer, summary, file, line, age); }
};

struct Status {
  int32_t rank = 0;
  Presence presence = Presence::kPresent;
  Seconds silence = 0;
  uint64_t called = 0, finished = 0;
  CallInfo last, current, asked;
  std::vector<int32_t> waits_for;
  void fields(auto&& visit) { visit(rank, presence, silence, called, finished, last, current, asked, waits_for); }
};

// Why a group broke. Python puts it into words.
struct Fault {
  enum Kind : uint8_t { kTimeout, kCancel, kMismatch, kLost, kAbort };
  Kind kind = kAbort;
  int32_t origin = 0;  // who saw it
  CallInfo call;
  Seconds timeout = 0;
  std::string reason;
  std::vector<Status> statuses;
  void fields(auto&& visit) { visit(kind, origin, call, timeout, reason, statuses); }
};

// Names a collective by its number or, with 0, a send by its signature.
struct CallId {
  uint64_t seq = 0, signature = 0;
  void fields(auto&& visit) { visit(seq, signature); }
};

struct Expulsion {
  int32_t rank = 0;
  Presence presence = Presence::kDead;
  void fields(auto&& visit) { visit(rank, presence); }
};

struct Goodbye {
  CallId last;
  uint64_t finished = 0, messages = 0;
  void fields(auto&& visit) { visit(last, finished, messages); }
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
