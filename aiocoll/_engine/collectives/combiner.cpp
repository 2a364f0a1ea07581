#include "collectives/combiner.h"

#include <algorithm>
#include <cstring>

namespace aiocoll {

constexpr size_t kPart = 8 << 10;         // stays in the nearest cache, and is whole elements and whole blocks
constexpr size_t kWrittenBack = 4 << 10;  // so little at a time that the reads of the next go on meanwhile

void Combiner::run(const Stage& stage, const Task& task, const Region& result, size_t size) {
  pointers_.resize(inputs.size());
  if (staging_.size() < inputs.size()) staging_.resize(inputs.size());
  stage.codec ? run_encoded(stage, task, result, size / stage.array_codec->size(1)) : run_plain(stage, task, result);
}

// An array at a time, so that those of a list are reduced where they lie. Small or strided ones go through staging.
void Combiner::run_plain(const Stage& stage, const Task& task, const Region& whole) {
  for (size_t at = 0, size; at < whole.size; at += size) {
    size = task.merges.empty() ? whole.size - at : std::min(kPart, whole.size - at);
    if (write_backs.size() > 1) size = std::min(kWrittenBack, size);
    if (!whole.data) size = std::min(size, std::max(kPart, whole.memory->rest_of_array(whole.offset + at)));
    for (size_t i = 0; i < inputs.size(); ++i) pointers_[i] = inputs[i].region.part(at, size).gathered(staging_[i]);
    const Region into = whole.part(at, size);
    char* result = into.data ? into.data : stored_.at_least(size);
    fold(stage, task, result, write_backs.empty() ? nullptr : write_backs[0] + at, size);
    into.write(result);
    for (size_t i = 1; i < write_backs.size(); ++i) std::memcpy(write_backs[i] + at, result, size);
  }
}

// In float32, whichever of the inputs and the result are encoded.
void Combiner::run_encoded(const Stage& stage, const Task& task, const Region& whole, size_t elements) {
  const Codec& output = stage.codec_of(task.span.encoded);
  const bool only_converts = inputs.size() == 1 && task.divisor == 1;
  for (size_t at = 0, length; at < elements; at += length) {
    length = std::min(kPart / sizeof(float), elements - at);
    const size_t bytes = length * sizeof(float);
    const Region into = whole.part(output.size(at), output.size(length));
    char* result = into.data ? into.data : stored_.at_least(into.size);
    char* floats = output.encode ? unrounded_.at_least(bytes) : result;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Codec& codec = stage.codec_of(inputs[i].encoded);
      const Region part = inputs[i].region.part(codec.size(at), codec.size(length));
      pointers_[i] = part.gathered(codec.decode ? gathered_ : staging_[i]);
      if (!codec.decode) continue;
      char* decoded = only_converts ? floats : staging_[i].at_least(bytes);
      codec.decode(decoded, pointers_[i], length);
      pointers_[i] = decoded;
    }
    const bool needs_kernel = !only_converts || (!output.encode && pointers_[0] != floats);
    if (needs_kernel) fold(stage, task, floats, nullptr, bytes);
    if (output.encode) output.encode(result, needs_kernel ? floats : pointers_[0], length);
    into.write(result);
  }
}

void Combiner::fold(const Stage& stage, const Task& task, char* result, char* copy, size_t size) {
  if (task.merges.empty()) return stage.kernel(result, copy, pointers_.data(), pointers_.size(), size, task.divisor);
  if (partials_.size() < inputs.size()) partials_.resize(inputs.size());
  for (const auto& merge : task.merges) {
    const bool last = &merge == &task.merges.back();
    const char* pair[] = {pointers_.at(merge.first), pointers_.at(merge.second)};
    char* merged = last ? result : partials_[merge.first].at_least(size);
    stage.kernel(merged, last ? copy : nullptr, pair, 2, size, last ? task.divisor : 1);
    pointers_[merge.first] = merged;
  }
}

}  // namespace aiocoll
