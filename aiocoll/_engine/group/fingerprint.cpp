#include "group/fingerprint.h"

#include <unordered_map>

namespace aiocoll {

uint64_t fingerprint(Status status) {
  const bool has_called = status.asked.seq && status.presence == Presence::kPresent;
  CallInfo& call = has_called ? status.asked : status.last;
  Writer facts;
  facts(status.presence, status.finished, call.seq, call.summary, call.file, call.line, call.key,
        status.asked.signature);
  if (!has_called) facts(status.called);
  return fnv1a(facts.bytes);
}

// The first ranks that do not answer keep statuses of their own, since the message says how long each has been silent.
std::vector<Status> merge_alike(std::vector<Status> statuses) {
  constexpr size_t kMostDescribed = 8;
  std::vector<Status> merged;
  std::unordered_map<uint64_t, size_t> places;
  size_t absent = 0;
  for (Status& status : statuses) {
    const bool apart = status.presence != Presence::kPresent && ++absent <= kMostDescribed;
    const size_t place = apart ? merged.size() : places.emplace(fingerprint(status), merged.size()).first->second;
    if (place == merged.size()) {
      merged.push_back(std::move(status));
    } else if (std::vector<int32_t>& runs = merged[place].alike; !runs.empty() && runs.back() == status.rank - 1) {
      ++runs.back();
    } else {
      runs.insert(runs.end(), 2, status.rank);
    }
  }
  return merged;
}

}  // namespace aiocoll
