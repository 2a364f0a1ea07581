// Reductions and copies, chosen by name and by what the processor offers.
#pragma once

#include <cstddef>

namespace aiocoll {

// Combines `count` inputs of `bytes` each, left to right, and divides by `divisor`. `out` may be one of the inputs,
// and nothing need be aligned.
using Kernel = void (*)(char* out, const char* const* inputs, size_t count, size_t bytes, size_t divisor);

// These give null for a pair that makes no sense.
Kernel find_kernel(const char* dtype, const char* op);
Kernel find_portable_kernel(const char* dtype, const char* op);
Kernel find_avx2_kernel(const char* dtype, const char* op);

// Turns `count` 16-bit floats into float32, and rounds them back. Nothing need be aligned.
struct Widening {
  void (*widen)(char* to, const char* from, size_t count);
  void (*narrow)(char* to, const char* from, size_t count);
};

// For float16 or bfloat16.
const Widening* find_widening(const char* dtype);
const Widening* find_avx2_widening(const char* dtype);

// `streaming` writes past the caches, for an array that would only flush them.
void copy_bytes(char* to, const char* from, size_t size, bool streaming = false);
void copy_with_avx2(char* to, const char* from, size_t size, bool streaming);

}  // namespace aiocoll
