// Reductions and copies, chosen by name and by what the processor offers.
#pragma once

#include <cstddef>

namespace aiocoll {

// Combines `count` inputs of `bytes` each, left to right, and divides by `divisor`. `out` may be one of the inputs,
// and nothing need be aligned. `copy` is null, or else gets the result too.
using Kernel = void (*)(char* out, char* copy, const char* const* inputs, size_t count, size_t bytes, size_t divisor);

// These give null for a pair that makes no sense.
Kernel find_kernel(const char* dtype, const char* op);
Kernel find_portable_kernel(const char* dtype, const char* op);
Kernel find_avx2_kernel(const char* dtype, const char* op);

// Elements that share the scales of blockwise int8. An array can be encoded in parts that begin at multiples of it.
constexpr size_t kInt8Block = 64;

// One way to hold floats, which are computed with as float32. Nothing need be aligned.
struct Codec {
  size_t (*size)(size_t count);  // in bytes
  // Both are null for float32 itself.
  void (*decode)(char* floats, const char* from, size_t count);
  void (*encode)(char* to, const char* floats, size_t count);
};

// These give null for an unknown name.
const Codec* find_codec(const char* name);
const Codec* find_portable_codec(const char* name);
const Codec* find_avx2_codec(const char* name);

// `streaming` writes past the caches, for an array that would only flush them.
void copy_bytes(char* to, const char* from, size_t size, bool streaming = false);
void copy_with_avx2(char* to, const char* from, size_t size, bool streaming);

}  // namespace aiocoll
