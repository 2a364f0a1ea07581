#include "calls/plan.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace aiocoll {
namespace {

constexpr size_t kFineFrom = 8 << 10;  // from here a size sways the choice of an algorithm

size_t start_of(const Term& term, size_t size) {
  if (term.part == term.parts) return size;
  const size_t units = (size + term.unit - 1) / term.unit;
  return std::min(size, term.unit * (term.part * (units / term.parts) + std::min(term.part, units % term.parts)));
}

}  // namespace

size_t size_class(size_t size) {
  if (size <= kFineFrom) return std::bit_ceil(size);
  const size_t step = std::bit_floor(size - 1) / 4;
  return (size + step - 1) / step * step;
}

void Plan::add_stage(Stage stage) {
  const auto note = [&](const Span& span) {
    if (std::max(span.offset, span.size) >= formulas.size()) throw std::invalid_argument("a span has no formula");
    if (span.buffer == Buffer::kIn || span.buffer == Buffer::kOut) callers_spans_.push_back(span);
  };
  for (const std::vector<Task>* tasks : {&stage.outgoing, &stage.incoming}) {
    for (const Task& task : *tasks) {
      note(task.span);
      for (const Task::Input& input : task.inputs) {
        if (input.peer < 0) note(input.span);
      }
    }
  }
  stages.push_back(std::move(stage));
}

Lengths Plan::measure(std::span<const size_t> sizes) const {
  Lengths lengths;
  lengths.values.reserve(formulas.size());
  for (const auto& [constant, terms] : formulas) {
    size_t value = constant;
    for (const Term& term : terms)
      value += term.size < sizes.size() ? term.factor * start_of(term, sizes[term.size]) : 0;
    lengths.values.push_back(value);
  }
  for (const Span& span : callers_spans_) {
    size_t& needed = span.buffer == Buffer::kIn ? lengths.in_bytes : lengths.out_bytes;
    needed = std::max(needed, lengths.values[span.offset] + lengths.values[span.size]);
  }
  return lengths;
}

}  // namespace aiocoll
