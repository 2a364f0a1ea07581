#include "kernels/changes.h"

#include <bit>

#include "kernels/unaligned.h"

namespace aiocoll {
namespace {

constexpr size_t kBlock = 64;  // elements, one for each bit of a mask

// The compiler makes vector code of the comparison, for any processor.
template <class T>
uint64_t differing(const char* before, const char* after) {
  static_assert(std::endian::native == std::endian::little);
  constexpr uint64_t kGather = 0x0102040810204080;  // a product with it has eight bytes' low bits in its top byte
  char flags[kBlock];
  for (size_t i = 0; i < kBlock; ++i) flags[i] = load<T>(before + i * sizeof(T)) != load<T>(after + i * sizeof(T));
  uint64_t mask = 0;
  for (size_t i = 0; i < kBlock; i += 8) mask |= load<uint64_t>(flags + i) * kGather >> 56 << i;
  return mask;
}

template <class T>
bool find(const char* before, const char* after, size_t elements, Changes& found) {
  Changes changes = found;  // in registers, which a write through its pointers cannot alias
  size_t next = 0;
  const auto append = [&](size_t block, uint64_t mask) {
    if (changes.count + std::popcount(mask) > changes.stride) return false;
    for (; mask; mask &= mask - 1, ++changes.count) {
      const size_t index = block + std::countr_zero(mask);
      size_t gap = index - next;
      for (; gap >= kLongGap; gap -= kLongGap) changes.gaps[changes.gap_bytes++] = kLongGap;
      changes.gaps[changes.gap_bytes++] = gap;
      next = index + 1;
      const T difference = load<T>(after + index * sizeof(T)) - load<T>(before + index * sizeof(T));
      const T folded = T(difference << 1) ^ T(-(difference >> (8 * sizeof(T) - 1)));
      for (size_t byte = 0; byte < sizeof(T); ++byte)
        changes.planes[byte * changes.stride + changes.count] = folded >> 8 * byte;
    }
    return true;
  };
  size_t block = 0;
  for (; block + kBlock <= elements; block += kBlock) {
    const uint64_t mask = differing<T>(before + block * sizeof(T), after + block * sizeof(T));
    if (mask && !append(block, mask)) return false;
  }
  uint64_t rest = 0;
  for (size_t i = block; i < elements; ++i)
    rest |= uint64_t{load<T>(before + i * sizeof(T)) != load<T>(after + i * sizeof(T))} << (i - block);
  if (!append(block, rest)) return false;
  found = changes;
  return true;
}

template <class T>
bool apply(char* array, size_t elements, const Changes changes) {
  size_t index = 0, done = 0;
  for (size_t i = 0; i < changes.gap_bytes; ++i) {
    index += changes.gaps[i];
    if (changes.gaps[i] == kLongGap) continue;
    if (index >= elements || done == changes.count) return false;
    T folded = 0;
    for (size_t byte = 0; byte < sizeof(T); ++byte)
      folded |= T(changes.planes[byte * changes.stride + done]) << 8 * byte;
    char* at = array + index * sizeof(T);
    store<T>(at, load<T>(at) + T(folded >> 1 ^ -(folded & 1)));
    ++index, ++done;
  }
  return done == changes.count;
}

bool with_integer(size_t width, auto action) {
  switch (width) {
    case 1:
      return action(uint8_t{});
    case 2:
      return action(uint16_t{});
    case 4:
      return action(uint32_t{});
    default:
      return action(uint64_t{});
  }
}

}  // namespace

bool find_changes(const char* before, const char* after, size_t elements, size_t width, Changes& changes) {
  return with_integer(width, [&](auto zero) { return find<decltype(zero)>(before, after, elements, changes); });
}

bool apply_changes(char* array, size_t elements, size_t width, const Changes& changes) {
  return with_integer(width, [&](auto zero) { return apply<decltype(zero)>(array, elements, changes); });
}

}  // namespace aiocoll
