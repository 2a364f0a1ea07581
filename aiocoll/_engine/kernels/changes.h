// Finds the elements in which two arrays differ, and makes one of the other, bit for bit.
//
// A change is the gap since the last one, and the difference of the two elements as integers. A gap is a sum of bytes,
// up to the first that is not 255. Differences are folded (0, -1, 1, -2 become 0, 1, 2, 3) and split into a plane for
// each of their bytes, so that a compressor finds the high planes nearly empty.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aiocoll {

struct Changes {
  uint8_t* gaps;
  size_t gap_bytes;
  uint8_t* planes;
  size_t stride;  // from one plane to the next, and so the most changes that they hold
  size_t count;
};

constexpr size_t kLongGap = 255;

// Elements are `width` bytes each: 1, 2, 4 or 8. Nothing need be aligned.

// Appends to `changes`, whose gaps need room for stride + elements / kLongGap bytes. False if there are too many.
bool find_changes(const char* before, const char* after, size_t elements, size_t width, Changes& changes);

// False if the changes are malformed, or lead past the end.
bool apply_changes(char* array, size_t elements, size_t width, const Changes& changes);

}  // namespace aiocoll
