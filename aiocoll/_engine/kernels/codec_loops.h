// The codecs' loops, compiled once for each instruction set like those of kernel_loops.h. All sets give the same bytes.
#pragma once

#include "kernels/kernel_loops.h"

namespace aiocoll {
namespace {

constexpr size_t kLanes = sizeof(Floats) / sizeof(float);

// Slower than BFloat16, but its float32 values lie in order, as they must to be sent.
struct OrderedBFloat16 {
  static constexpr size_t width = sizeof(Halves);
  static Floats read(const char* at) { return (Floats)(__builtin_convertvector(load<Halves>(at), Words) << 16); }
  static void write(char* at, Floats value) {
    // It may be given any float32, and rounding could carry a NaN into zero, or cut it down to infinity.
    const Words rounded = value == value ? BFloat16::round(value) : (Words)value | 0x400000;
    store(at, __builtin_convertvector(rounded >> 16, Halves));
  }
};

template <class From, class To>
void convert(char* to, const char* from, size_t count) {
  for (; count >= kLanes; count -= kLanes, from += From::width, to += To::width) To::write(to, From::read(from));
  char padded[sizeof(Floats)] = {};
  std::memcpy(padded, from, count * From::width / kLanes);
  To::write(padded, From::read(padded));
  std::memcpy(to, padded, count * To::width / kLanes);
}

template <class From, class To>
void cast(char* __restrict to, const char* __restrict from, size_t count) {
  for (size_t i = 0; i < count; ++i) store(to + i * sizeof(To), static_cast<To>(load<From>(from + i * sizeof(From))));
}

// A block is two scales, and then a sign and a 7-bit code for each element. The coarse scale is the block's largest
// magnitude. The fine one is the largest that the coarse would round to zero, so an outlier does not wipe out its
// neighbours. Word j holds the codes of elements j, 16 + j, 32 + j and 48 + j, which needs no shuffle.
struct Int8 {
  using Ints = int32_t __attribute__((vector_size(kVector)));
  static constexpr int kFineSteps = 15, kCoarseSteps = 110;  // codes 0 to 15, and 16 to 125
  static constexpr int kInfinity = 126, kNan = 127;
  static constexpr int32_t kInfinityBits = 0x7f800000;
  // The scales are float32 without the sign and so many low bits. The coarse one holds any float16 exactly, which
  // could overflow if it were rounded up.
  static constexpr int kCoarseCut = 12, kFineCut = 18;
  static constexpr size_t kScales = 4, kBytes = kScales + kInt8Block, kVectors = kInt8Block / kLanes;

  static size_t size(size_t count) { return (count + kInt8Block - 1) / kInt8Block * kBytes; }

  static Floats steps_of(Ints is_fine) { return is_fine ? Floats{} + kFineSteps : Floats{} + kCoarseSteps; }

  // The bits of a scale that no lane exceeds, or of the largest there is. Magnitudes order as their bits do.
  static int32_t ceiling(Ints magnitudes, int cut) {
    const int32_t unit = 1 << cut, largest = kInfinityBits - unit;
    int32_t most = 0;
    for (size_t lane = 0; lane < kLanes; ++lane) most = magnitudes[lane] > most ? magnitudes[lane] : most;
    return most > largest ? largest : (most + unit - 1) & -unit;
  }

  static void encode_block(char* to, const char* floats) {
    Ints finite[kVectors], most{}, most_fine{};
    for (size_t i = 0; i < kVectors; ++i) {
      const Ints magnitude = load<Ints>(floats + i * kVector) & 0x7fffffff;
      finite[i] = magnitude & (magnitude < kInfinityBits);
      most = finite[i] > most ? finite[i] : most;
    }
    const int32_t coarse = ceiling(most, kCoarseCut);
    const Ints least_coarse = (Ints)((Floats)(Ints{} + coarse) / (2.0f * kCoarseSteps)) + 1;
    for (const Ints& magnitude : finite) {
      const Ints if_fine = magnitude & (magnitude < least_coarse);
      most_fine = if_fine > most_fine ? if_fine : most_fine;
    }
    const int32_t fine = ceiling(most_fine, kFineCut);
    store<uint32_t>(to, uint32_t(coarse) << 1 | fine >> kFineCut);

    const Ints fine_divisor = Ints{} + (fine ? fine : kInfinityBits);
    for (size_t word = 0; word < kVectors / 4; ++word) {
      Words codes{};
      for (size_t byte = 0; byte < 4; ++byte) {
        const size_t i = byte * kVectors / 4 + word;
        const Ints bits = load<Ints>(floats + i * kVector), magnitude = bits & 0x7fffffff;
        const Ints is_fine = finite[i] < least_coarse;
        const Floats share = (Floats)finite[i] / (Floats)(is_fine ? fine_divisor : Ints{} + coarse);
        Ints code = __builtin_convertvector(share * steps_of(is_fine) + 0.5f, Ints);
        code = is_fine ? code : (code > 1 ? code : Ints{} + 1) + kFineSteps;
        code = magnitude < kInfinityBits ? code : kInfinity - (magnitude > kInfinityBits);
        codes |= ((Words)code | (Words)bits >> 31 << 7) << 8 * byte;
      }
      store(to + kScales + word * kVector, codes);
    }
  }

  static void decode_block(char* floats, const char* from) {
    const Words scales = Words{} + load<uint32_t>(from);
    const Floats coarse = (Floats)(scales >> (kCoarseCut + 1) << kCoarseCut);
    const Floats fine = (Floats)(scales << (kFineCut + 1) >> 1);
    for (size_t word = 0; word < kVectors / 4; ++word) {
      Words codes = load<Words>(from + kScales + word * kVector);
      for (size_t byte = 0; byte < 4; ++byte, codes >>= 8) {
        const Ints code = (Ints)(codes & 0x7f), is_fine = code <= kFineSteps;
        const Floats steps = __builtin_convertvector(is_fine ? code : code - kFineSteps, Floats);
        Ints bits = (Ints)(steps / steps_of(is_fine) * (is_fine ? fine : coarse));
        bits = code < kInfinity ? bits : kInfinityBits | ((code == kNan) & 0x400000);
        store(floats + (byte * kVectors / 4 + word) * kVector, (Words)bits | codes >> 7 << 31);
      }
    }
  }

  static void encode(char* to, const char* floats, size_t count) {
    char last[kInt8Block * sizeof(float)] = {};
    for (; count >= kInt8Block; count -= kInt8Block, to += kBytes, floats += sizeof last) encode_block(to, floats);
    if (count) encode_block(to, static_cast<char*>(std::memcpy(last, floats, count * sizeof(float))));
  }

  static void decode(char* floats, const char* from, size_t count) {
    char last[kInt8Block * sizeof(float)];
    for (; count >= kInt8Block; count -= kInt8Block, from += kBytes, floats += sizeof last) decode_block(floats, from);
    if (!count) return;
    decode_block(last, from);
    std::memcpy(floats, last, count * sizeof(float));
  }
};

template <class Narrow>
constexpr Codec kNarrow{[](size_t count) { return 2 * count; }, convert<Narrow, Native<Floats>>,
                        convert<Native<Floats>, Narrow>};
constexpr Codec kFloat32{[](size_t count) { return 4 * count; }};
constexpr Codec kFloat64{[](size_t count) { return 8 * count; }, cast<double, float>, cast<float, double>};
constexpr Codec kInt8{Int8::size, Int8::decode, Int8::encode};

const Codec* choose_codec(const char* name) {
  if (is(name, "blockwise int8")) return &kInt8;
  if (is(name, "float16")) return &kNarrow<Float16>;
  if (is(name, "bfloat16")) return &kNarrow<OrderedBFloat16>;
  return is(name, "float32") ? &kFloat32 : is(name, "float64") ? &kFloat64 : nullptr;
}

}  // namespace
}  // namespace aiocoll
