// A kind of call, prepared once by Python and never changed: the engine's form of plan.py, in bytes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace aiocoll {

enum class Buffer { kIn, kOut, kScratch, kWindow, kBlob, kLaunchTime };

struct Span {
  Buffer buffer;
  size_t offset;  // a number, for windows and blobs
  size_t size;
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

struct Label {
  uint64_t signature = 0;
  std::string summary;  // for messages; only Python reads it
};

struct Call {
  enum Kind { kCollective, kSend, kReceive, kProbe };
  // What it receives. Objects and states come in blobs, and only a state's may be of any size.
  enum Cargo { kArrays, kObject, kState };
  Kind kind;
  std::shared_ptr<const Label> label;
  std::vector<Stage> stages;
  size_t in_bytes = 0, out_bytes = 0;  // the least that the stages need
  int peer = -1;                       // for a send or a receive, with its tag
  uint64_t tag = 0;
  Cargo cargo = kArrays;
  // A backend moves the data: the engine only matches the call, then holds it under its deadline until told.
  bool offloaded = false;
  // Offloaded to a GPU, and so placed in its launch order. A collective's last stage finds the latest time proposed.
  bool ordered = false;
  uint64_t stream = 0;  // names the group's collectives, or one pair's messages, alike on all ranks

  bool into_blob() const { return kind == kReceive && cargo != kArrays; }
  // Whether its success can be undone, if it is cancelled before Python has heard of that.
  bool revocable() const { return kind == kProbe || (kind == kReceive && !offloaded); }
};

}  // namespace aiocoll
