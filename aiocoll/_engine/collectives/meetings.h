// Pairs up the ranks' keyed calls, and puts them in one order. No I/O and no lock.
//
// The n-th calls with one key, one from each rank, make a meeting. A rank tells all the others when it comes to one,
// and proposes a time for it once it has heard that all have come. The call then takes its turn by the rule of
// launch_order.h. Until it has proposed, a rank may abandon the meeting without asking anyone, since no call is due
// without every rank's proposal.
//
// A rank that gives a call up later than that is out of step: its next call with the key may be a second try, and the
// others' their next step. So it retires the key, which abandons every meeting to which it has yet to come.
#pragma once

#include <deque>
#include <list>
#include <string>

#include "calls/launch_order.h"

namespace aiocoll {

constexpr size_t kMaxKey = 256 + 1;  // bytes, with the one that tells a string from a number
constexpr size_t kMaxPendingKeys = 1 << 16, kAbandonedKeysKept = 1 << 16;

// What a rank tells all the others. They get its notes in order.
struct KeyNote {
  enum Kind : uint32_t { kCame, kCameLate, kProposed, kAbandoned, kRetired };
  Kind kind;
  std::string key;
  uint64_t back = 0;   // how many more calls with this key the sender has made since
  uint64_t check = 0;  // the call's signature; in a proposal, the meeting's fingerprint
  uint64_t value = 0;  // the time proposed, or the rank that gave up
};

// The calls of a meeting differ.
struct KeyedMismatch {
  uint64_t call;
  std::vector<uint64_t> signatures;  // by rank
};

class Meetings {
 public:
  // What has become of one of this rank's calls.
  struct Outcome {
    enum Kind : uint8_t { kDue, kAbandoned, kRetired };
    uint64_t call;
    Kind kind;
    int rank;  // that came last, or that gave up
  };

  Meetings(int rank, int size, size_t abandoned_kept = kAbandonedKeysKept)
      : rank_(rank), size_(size), abandoned_kept_(abandoned_kept) {}

  // These two throw KeyedMismatch.
  void come(uint64_t call, const std::string& key, uint64_t signature);
  void hear(int peer, const KeyNote& note);
  // Abandons a call's meeting, unless it is too late for that.
  bool withdraw(uint64_t call);
  void retire(const std::string& key);
  // The ranks that have not come to a call's meeting.
  std::vector<int> missing(uint64_t call) const;
  // Whether a call of this rank's waits for that one to come.
  bool awaits(int peer) const;

  size_t pending() const { return pending_.size(); }
  size_t keys_kept() const { return lines_.size(); }
  void reset();

  // For the owner to take.
  std::deque<KeyNote> notes;
  std::vector<Outcome> outcomes;

 private:
  struct Meeting {
    uint64_t call = 0;  // this rank's, once it has come
    int came = 0, proposed = 0, last = -1;
    uint64_t signature = 0, time = 0;
    uint64_t fingerprint = 0, agreed = 0;  // which calls these are, as this rank and as the first to propose see it
    std::vector<uint64_t> signatures;      // by rank, once they differ
  };
  // The meetings of one key. One that some rank has yet to come to is abandoned unless it is open, so a rank may be
  // any number of them behind.
  struct Line {
    std::vector<uint64_t> came;  // how many calls each rank has made
    uint64_t most = 0, total = 0;
    std::map<uint64_t, Meeting> open;
    uint64_t retired_at = UINT64_MAX;  // the first that can never be held
    int quitter = -1;                  // the latest rank to give one up
    bool is_idle = false;
    std::list<const std::string*>::iterator place;  // among the idle
  };
  using Entry = std::pair<const std::string, Line>;
  using Open = std::map<uint64_t, Meeting>::iterator;
  // A call of this rank's that is neither due nor abandoned.
  struct Pending {
    Entry* entry;  // null once all have proposed, and it waits only for its turn
    Open meeting;
    int last = -1;  // to come
    bool awaits(int rank) const { return entry && entry->second.came[rank] <= meeting->first; }
  };

  Entry& line_of(const std::string& key);
  Open arrive(int rank, Line& line, uint64_t signature);
  void propose_if_all_came(Entry& entry, Open meeting);
  void count_proposal(Line& line, Open meeting, uint64_t fingerprint, uint64_t time);
  void abandon(Line& line, Open meeting, int quitter);
  void close_line(Line& line, int rank);
  void report_abandoned(uint64_t call, const Line& line, uint64_t number);
  void report_due(const std::vector<uint64_t>& calls);
  void tidy(Entry& entry);

  const int rank_, size_;
  const size_t abandoned_kept_;
  std::unordered_map<std::string, Line> lines_;
  std::list<const std::string*> idle_;  // keys that are kept only for calls which have yet to come, oldest first
  std::vector<uint64_t> arrivals_;      // how many calls each rank has made, with any key
  std::unordered_map<uint64_t, Pending> pending_;
  LaunchOrder order_;
};

}  // namespace aiocoll
