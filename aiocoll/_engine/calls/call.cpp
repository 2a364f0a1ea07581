#include "calls/call.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace aiocoll {
namespace {

constexpr size_t kMostShown = 160;  // of a list's numbers: more than a message has room for

// Alike in every process.
uint64_t mix(uint64_t hash, std::span<const int64_t> numbers) {
  for (const int64_t number : numbers) {
    hash = (hash ^ number) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  }
  return hash;
}

// Appends the dimensions as Summary.unpack reads them. A hash stands for the end of a long list.
std::string summarize(const std::string& outline, const Dimensions& dimensions) {
  const auto lists = {&dimensions.shape, &dimensions.counts, &dimensions.send_counts, &dimensions.recv_counts};
  size_t words = 3;
  for (const auto* list : lists) words += 1 + std::min(list->size(), kMostShown + 1);
  std::string summary(outline.size() + words * sizeof(int64_t), '\0');
  char* next = std::ranges::copy(outline, summary.data()).out;
  const auto put = [&](int64_t word) { std::memcpy(std::exchange(next, next + sizeof word), &word, sizeof word); };
  for (const uint64_t number : {dimensions.tag, dimensions.numel_in, dimensions.numel_out}) put(number);
  for (const auto* list : lists) {
    put(std::min(list->size(), kMostShown + 1));
    std::ranges::for_each(std::span(*list).first(std::min(list->size(), kMostShown)), put);
    if (list->size() > kMostShown) put(mix(0, std::span(*list).subspan(kMostShown)));
  }
  return summary;
}

}  // namespace

std::shared_ptr<const Call> Call::with(const Dimensions& dimensions) const {
  auto call =
      std::make_shared<Call>(Call{kind, outline, plan, peer, cargo, offloaded, offloaded_bytes, ordered, stream});
  const uint64_t signature = mix(mix(outline->signature, dimensions.shape), dimensions.counts);
  call->label = std::make_shared<const Label>(Label{signature, summarize(outline->summary, dimensions)});
  call->tag = dimensions.tag;
  call->lengths = plan->measure(dimensions.sizes);
  if (kind == kProbe) call->lengths.out_bytes = sizeof(int32_t);
  if (plan->finds_counts) call->known = std::make_unique<const Dimensions>(dimensions);
  return call;
}

}  // namespace aiocoll
