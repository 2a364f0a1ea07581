// The engine's form of plan.py, in bytes. One plan serves a class of sizes, so its offsets and lengths are formulas.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace aiocoll {

// Returns the largest size in the class of this one.
size_t size_class(size_t size);

// A multiple of the place at which `part` starts, if a call's size number `size` is cut as parts.py does.
struct Term {
  int64_t factor;
  size_t size, part, parts, unit;
};

struct Formula {
  int64_t constant;
  std::vector<Term> terms;
};

enum class Buffer { kIn, kOut, kScratch, kWindow, kBlob, kLaunchTime, kCounts };

struct Span {
  Buffer buffer;
  // These two number the plan's formulas. The offset of a window or a blob is its number.
  size_t offset, size;
  bool whole;    // the size is that of the buffer
  bool encoded;  // it is held and sent in the stage's codec; `size` is still what it would take in the array
};

struct Task {
  enum Kind { kSend, kReceive, kReduce, kCopy };
  struct Input {
    int peer;  // -1 for a local span
    Span span;
  };
  using Merges = std::vector<std::pair<size_t, size_t>>;
  Kind kind;
  size_t delay;  // in ticks
  int needs;
  Span span;
  std::vector<int> peers;
  std::vector<Input> inputs;
  size_t divisor;
  Merges merges;
  bool steady;  // a send of what is not written until its readers have read it
};

// One schedule. A list of mixed dtypes is reduced in one stage for each.
struct Stage {
  std::vector<Task> outgoing, incoming;
  size_t segment, scratch, windows, depth;
  Kernel kernel;
  // If any span is encoded: how it is, and how the arrays hold their floats. The kernel is then that of float32.
  const Codec *codec, *array_codec;
  // Each send of the input is reduced by its reader, who sends the result back for the same place in the output. So
  // the reader may write it there itself.
  bool writes_back;

  const Codec& codec_of(bool encoded) const { return *(encoded ? codec : array_codec); }
  size_t encoded_size(size_t size) const { return codec ? codec->size(size / array_codec->size(1)) : size; }
};

// A plan's formulas, worked out for one call.
struct Lengths {
  std::vector<size_t> values;
  size_t in_bytes = 0, out_bytes = 0;  // the least that the stages need
};

struct Plan {
  std::vector<Formula> formulas;
  std::vector<Stage> stages;
  size_t size_class = 0;      // of the calls that it serves, or 0 if it serves all
  size_t smallest_class = 0;  // in its group, which all smaller sizes share
  // If not 0: its first stage finds a count of rows for each of so many ranks, and so the sizes of the output's blocks.
  size_t finds_counts = 0;

  void add_stage(Stage stage);
  // Sizes that have yet to be found count as 0.
  Lengths measure(std::span<const size_t> sizes) const;

 private:
  std::vector<Span> callers_spans_;
};

}  // namespace aiocoll
