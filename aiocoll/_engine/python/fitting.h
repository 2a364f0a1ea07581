// Whether the shapes and counts of a call fit each other, for a call that has passed all its other checks. calls.py
// has the same rules, and explains a call that breaks them.
#pragma once

#include <optional>

#include "calls/call.h"
#include "python/arguments.h"

namespace aiocoll {

// How the sizes of a call's input and output depend on each other.
enum class Sizing { kFixed, kWhole, kGather, kScatter, kReduceScatter, kAllToAll, kObjects };

struct Fit {
  Dimensions dimensions;
  size_t largest;                  // the size whose class chooses the plan
  std::vector<int64_t> out_shape;  // for a new output
};

class Fitter {
 public:
  // Without `reduces`, the plan's sizes are in bytes.
  Fitter(const Arguments& arguments, int rank, int size, bool reduces, Fit& fit);
  // Either array may be missing.
  bool fit(Sizing sizing, Call::Kind kind, const Arguments::Leaf* in, const Arguments::Leaf* out, bool makes_output);

 private:
  using Numbers = std::span<const int64_t>;
  bool fit_whole(Call::Kind kind, const Arguments::Leaf* in, const Arguments::Leaf* out);
  bool fit_blocks(const Arguments::Leaf& block, const Arguments::Leaf* whole);
  bool fit_reduce_scatter(const Arguments::Leaf& whole, const Arguments::Leaf* block);
  bool fit_all_to_all(const Arguments::Leaf& source, const Arguments::Leaf* target);
  bool share_equally(int64_t rows, std::vector<int64_t>& counts) const;
  int64_t add_blocks(Numbers counts, int64_t row);
  bool expect_rows(int64_t rows, Numbers rest, const Arguments::Leaf* array);
  Numbers shape_of(const Arguments::Leaf& leaf) const { return arguments_.shape_of(leaf); }

  const Arguments& arguments_;
  const size_t rank_, size_;
  const bool reduces_;
  size_t unit_ = 1;
  Fit& fit_;
  Dimensions& dimensions_;
};

}  // namespace aiocoll
