#include "python/fitting.h"

#include <algorithm>
#include <numeric>

namespace aiocoll {
namespace {

using Leaf = Arguments::Leaf;

constexpr int64_t kTooMany = -1;

int64_t product(std::span<const int64_t> lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), uint64_t{1}, std::multiplies<uint64_t>());
}

bool has_rows(std::span<const int64_t> shape, int64_t rows, std::span<const int64_t> rest) {
  return !shape.empty() && shape[0] == rows && std::ranges::equal(shape.subspan(1), rest);
}

void assign(std::vector<int64_t>& to, std::span<const int64_t> from) { to.assign(from.begin(), from.end()); }

}  // namespace

Fitter::Fitter(const Arguments& arguments, int rank, int size, bool reduces, Fit& fit)
    : arguments_(arguments), rank_(rank), size_(size), reduces_(reduces), fit_(fit), dimensions_(fit.dimensions) {
  for (auto* list : {&dimensions_.counts, &dimensions_.send_counts, &dimensions_.recv_counts}) list->clear();
  dimensions_.sizes.clear();
  dimensions_.tag = arguments.tag;
  fit_.largest = 0;
}

bool Fitter::fit(Sizing sizing, Call::Kind kind, const Leaf* in, const Leaf* out, bool makes_output) {
  if (sizing == Sizing::kObjects)
    return dimensions_.shape.clear(), dimensions_.numel_in = dimensions_.numel_out = 0, true;
  unit_ = reduces_ ? 1 : (in ? in : out)->itemsize;
  if (sizing == Sizing::kWhole) return fit_whole(kind, in, out);
  const bool fits = sizing == Sizing::kGather          ? fit_blocks(*in, out)
                    : sizing == Sizing::kScatter       ? fit_blocks(*out, in)
                    : sizing == Sizing::kReduceScatter ? fit_reduce_scatter(*in, out)
                                                       : fit_all_to_all(*in, out);
  dimensions_.numel_in = in ? in->size / in->itemsize : 0;
  dimensions_.numel_out = out ? out->size / out->itemsize : makes_output ? product(fit_.out_shape) : 0;
  return fits;
}

bool Fitter::fit_whole(Call::Kind kind, const Leaf* in, const Leaf* out) {
  assign(dimensions_.shape, shape_of(in ? *in : *out));
  const size_t numel = product(dimensions_.shape);
  dimensions_.numel_in = kind == Call::kReceive ? 0 : numel;
  dimensions_.numel_out = kind == Call::kSend ? 0 : numel;
  dimensions_.sizes.push_back(fit_.largest = numel * unit_);
  return !in || !out || std::ranges::equal(shape_of(*in), shape_of(*out));
}

bool Fitter::fit_blocks(const Leaf& block, const Leaf* whole) {
  const Numbers shape = shape_of(block);
  assign(dimensions_.shape, shape);
  if (const Numbers counts = arguments_.counts(Arguments::kCounts); !counts.empty()) {
    assign(dimensions_.counts, counts);
    dimensions_.shape[0] = Dimensions::kVaries;
    const Numbers rest = shape.subspan(1);
    return counts[rank_] == shape[0] && expect_rows(add_blocks(counts, product(rest)), rest, whole);
  }
  dimensions_.counts.assign(size_, 1);
  const int64_t rows = add_blocks(dimensions_.counts, product(shape));
  if (expect_rows(rows, shape, whole)) return true;
  return rows != kTooMany && !shape.empty() && expect_rows(rows * shape[0], shape.subspan(1), whole);
}

bool Fitter::fit_reduce_scatter(const Leaf& whole, const Leaf* block) {
  const Numbers shape = shape_of(whole), rest = shape.subspan(1);
  std::vector<int64_t>& counts = dimensions_.counts;
  assign(dimensions_.shape, shape);
  assign(counts, arguments_.counts(Arguments::kCounts));
  for (size_t rank = counts.size(); rank < size_; ++rank)
    counts.push_back(shape[0] / size_ + (rank < shape[0] % size_));
  if (add_blocks(counts, product(rest)) != shape[0]) return false;
  return expect_rows(counts[rank_], rest, block) || (counts[rank_] == 1 && std::ranges::equal(shape_of(*block), rest));
}

bool Fitter::fit_all_to_all(const Leaf& source, const Leaf* target) {
  const Numbers shape = shape_of(source), rest = shape.subspan(1);
  std::vector<int64_t>&sent = dimensions_.send_counts, &received = dimensions_.recv_counts;
  assign(dimensions_.shape, shape);
  assign(sent, arguments_.counts(Arguments::kSendCounts));
  assign(received, arguments_.counts(Arguments::kRecvCounts));
  const bool sends_equally = sent.empty();
  if (!sends_equally || !received.empty()) dimensions_.shape[0] = Dimensions::kVaries;
  if (sends_equally && !share_equally(shape[0], sent)) return false;
  if (received.empty() && sends_equally) received = sent;
  if (received.empty() && !(target && share_equally(shape_of(*target)[0], received))) return false;
  const int64_t row = product(rest);
  return sent[rank_] == received[rank_] && add_blocks(sent, row) == shape[0] &&
         expect_rows(add_blocks(received, row), rest, target);
}

bool Fitter::share_equally(int64_t rows, std::vector<int64_t>& counts) const {
  counts.assign(size_, rows / size_);
  return rows % size_ == 0;
}

// Gives the plan the end of each block, and returns the number of rows.
int64_t Fitter::add_blocks(Numbers counts, int64_t row) {
  int64_t rows = 0, end;
  for (const int64_t count : counts) {
    if (__builtin_add_overflow(rows, count, &rows) || __builtin_mul_overflow(rows, row * unit_, &end)) return kTooMany;
    dimensions_.sizes.push_back(end);
    fit_.largest = std::max(fit_.largest, count * row * unit_);
  }
  return rows;
}

// Says whether an array that was given has that shape. One that is to be made gets it.
bool Fitter::expect_rows(int64_t rows, Numbers rest, const Leaf* array) {
  if (array) return has_rows(shape_of(*array), rows, rest);
  fit_.out_shape.assign(1, rows);
  fit_.out_shape.insert(fit_.out_shape.end(), rest.begin(), rest.end());
  return rows != kTooMany;
}

}  // namespace aiocoll
