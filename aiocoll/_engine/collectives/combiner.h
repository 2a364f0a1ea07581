// Computes one segment of a reduce step, whose operands may be strided, span several arrays, or be encoded.
#pragma once

#include "base/memory.h"
#include "calls/call.h"

namespace aiocoll {

class Combiner {
 public:
  struct Operand {
    Region region;
    bool encoded;
  };
  std::vector<Operand> inputs;     // the task's, which the caller fills in
  std::vector<char*> write_backs;  // likewise: more places for the result, if nothing is encoded

  // Reduces `inputs` into `result`. `size` is what the segment takes in the array.
  void run(const Stage& stage, const Task& task, const Region& result, size_t size);
  void free_memory() { *this = {}; }

 private:
  void run_plain(const Stage& stage, const Task& task, const Region& whole);
  void run_encoded(const Stage& stage, const Task& task, const Region& whole, size_t elements);
  void fold(const Stage& stage, const Task& task, char* result, char* copy, size_t size);

  std::vector<const char*> pointers_;
  std::vector<Bytes> staging_, partials_;  // by input
  Bytes gathered_, unrounded_, stored_;
};

}  // namespace aiocoll
