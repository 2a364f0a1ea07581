// The reduction loops, compiled once for each instruction set. All of it is private to the including file and uses no
// library template, so that the linker cannot hand one set's code to the other.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/kernels.h"
#include "kernels/unaligned.h"

#if defined(__F16C__)
#include <immintrin.h>
#endif

namespace aiocoll {
namespace {

// A format says how `width` bytes become a Value to compute with, and back.
template <class T>
struct Native {
  using Value = T;
  static constexpr size_t width = sizeof(T);
  static T read(const char* at) { return load<T>(at); }
  static void write(char* at, T value) { store(at, value); }
};

#if defined(__AVX2__)
constexpr size_t kVector = 32;
#else
constexpr size_t kVector = 16;
#endif
using Floats = float __attribute__((vector_size(kVector)));
using Words = uint32_t __attribute__((vector_size(kVector)));
using Halves = uint16_t __attribute__((vector_size(kVector / 2)));

struct Float16 {
  using Value = Floats;
  static constexpr size_t width = sizeof(Halves);
#if defined(__F16C__)
  static Floats read(const char* at) { return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at))); }
  static void write(char* at, Floats value) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(at), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static Floats read(const char* at) {
    const Words half = __builtin_convertvector(load<Halves>(at), Words), size = half & 0x7fff;
    const Words normal = (size << 13) + (112 << 23);
    const Words tiny = (Words)(__builtin_convertvector(size, Floats) * 0x1p-24f);
    return (Floats)((size < 0x400 ? tiny : size < 0x7c00 ? normal : normal | 0x7f800000) | (half & 0x8000) << 16);
  }
  static void write(char* at, Floats value) {
    const Words bits = (Words)value, size = bits & 0x7fffffff;
    const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Adding one half leaves a subnormal's bits, rounded to even, at the bottom of the mantissa.
    const Words tiny = (Words)((Floats)size + 0.5f) - 0x3f000000;
    const Words huge = ((Words)(size > 0x7f800000) & 0x200) | 0x7c00;
    const Words half = size < 0x38800000 ? tiny : size < 0x47800000 ? normal : huge;
    store(at, __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves));
  }
#endif
};

struct Interleaved {
  Floats even, odd;
};

// Two elements to a word, so that neither direction needs a shuffle.
struct BFloat16 {
  using Value = Interleaved;
  static constexpr size_t width = sizeof(Words);
  static Interleaved read(const char* at) {
    const Words pairs = load<Words>(at);
    return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
  }
  // A NaN made from bfloat16 inputs has no low bits set, so rounding cannot carry it into another value.
  static Words round(Floats value) { return (Words)value + 0x7fff + ((Words)value >> 16 & 1); }
  static void write(char* at, Interleaved value) {
    store(at, round(value.even) >> 16 | (round(value.odd) & 0xffff0000));
  }
};

template <class T>
struct Complex {
  T real, imag;
};

// clang-format off
struct Sum { template <class T> static T of(T a, T b) { return a + b; } };
struct Min { template <class T> static T of(T a, T b) { return (a < b) | (a != a) ? a : b; } };
struct Max { template <class T> static T of(T a, T b) { return (a > b) | (a != a) ? a : b; } };
struct And { template <class T> static T of(T a, T b) { return a & b; } };
struct Or  { template <class T> static T of(T a, T b) { return a | b; } };
struct Xor { template <class T> static T of(T a, T b) { return a ^ b; } };
// clang-format on
struct Product {
  template <class T>
  static T of(T a, T b) {
    return a * b;
  }
  static uint16_t of(uint16_t a, uint16_t b) { return uint32_t{a} * b; }  // as int it could overflow
  template <class T>
  static Complex<T> of(Complex<T> a, Complex<T> b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
};

template <class Op, class T>
T combine(T a, T b) {
  return Op::of(a, b);
}
template <class Op>
Interleaved combine(Interleaved a, Interleaved b) {
  return {Op::of(a.even, b.even), Op::of(a.odd, b.odd)};
}

template <class T>
T divide(T value, float by) {
  return value / by;
}
Interleaved divide(Interleaved value, float by) { return {value.even / by, value.odd / by}; }

template <class Format, class Op, bool kAverage = false>
void reduce(char* out, char* copy, const char* const* inputs, size_t count, size_t bytes, size_t divisor) {
  using Value = typename Format::Value;
  constexpr size_t width = Format::width, tile = 8 * kVector / sizeof(Value);
  const auto finish = [by = static_cast<float>(divisor)]([[maybe_unused]] char* at, Value value) {
    if constexpr (kAverage) value = divide(value, by);
    Format::write(at, value);
  };
  const size_t units = bytes / width;
  const char *first = inputs[0], *last = inputs[count - 1];
  if (count == 2 && copy) {
#pragma GCC ivdep
#pragma GCC unroll 2
    for (size_t i = 0; i < units; ++i) {
      const Value value = combine<Op>(Format::read(first + i * width), Format::read(last + i * width));
      finish(out + i * width, value);
      finish(copy + i * width, value);
    }
  } else if (count == 2) {
#pragma GCC ivdep
#pragma GCC unroll 4
    for (size_t i = 0; i < units; ++i) {
      finish(out + i * width, combine<Op>(Format::read(first + i * width), Format::read(last + i * width)));
    }
  } else {
    // Partial results stay wide, so narrow floats are rounded once. A tile fits the registers, and is so short that all
    // the inputs are read side by side, and their cache misses overlap.
    const auto fold = [&](size_t at, size_t length) __attribute__((always_inline)) {
      Value partial[tile];
      for (size_t i = 0; i < length; ++i) partial[i] = Format::read(first + at + i * width);
      for (size_t k = 1; k < count; ++k) {
        const char* input = inputs[k] + at;
        for (size_t i = 0; i < length; ++i) partial[i] = combine<Op>(partial[i], Format::read(input + i * width));
      }
      for (size_t i = 0; i < length; ++i) finish(out + at + i * width, partial[i]);
      if (copy) std::memcpy(copy + at, out + at, length * width);
    };
    size_t start = 0;
    for (; start + tile <= units; start += tile) fold(start * width, tile);
    if (start < units) fold(start * width, units - start);
  }
  // Only the formats that read a whole vector can leave a tail.
  if (const size_t at = units * width, rest = bytes - at; rest) {
    char padded[width] = {};
    const auto tail = [&](size_t k) {
      std::memcpy(padded, inputs[k] + at, rest);
      return Format::read(padded);
    };
    Value value = tail(0);
    for (size_t k = 1; k < count; ++k) value = combine<Op>(value, tail(k));
    finish(padded, value);
    std::memcpy(out + at, padded, rest);
    if (copy) std::memcpy(copy + at, padded, rest);
  }
}

bool is(const char* a, const char* b) { return std::strcmp(a, b) == 0; }

Kernel bitwise(const char* op) {
  using Byte = Native<uint8_t>;
  return is(op, "band")   ? reduce<Byte, And>
         : is(op, "bor")  ? reduce<Byte, Or>
         : is(op, "bxor") ? reduce<Byte, Xor>
                          : nullptr;
}

// Sums and products wrap, so they are those of the unsigned type.
template <class T, class Unsigned>
Kernel integer(const char* op) {
  if (is(op, "sum")) return reduce<Native<Unsigned>, Sum>;
  if (is(op, "prod")) return reduce<Native<Unsigned>, Product>;
  return is(op, "min") ? reduce<Native<T>, Min> : is(op, "max") ? reduce<Native<T>, Max> : bitwise(op);
}

template <class Format>
Kernel floating(const char* op) {
  if (is(op, "sum")) return reduce<Format, Sum>;
  if (is(op, "avg")) return reduce<Format, Sum, true>;
  if (is(op, "prod")) return reduce<Format, Product>;
  return is(op, "min") ? reduce<Format, Min> : is(op, "max") ? reduce<Format, Max> : nullptr;
}

template <class T>
Kernel complex(const char* op) {
  if (is(op, "prod")) return reduce<Native<Complex<T>>, Product>;
  return is(op, "sum") || is(op, "avg") ? floating<Native<T>>(op) : nullptr;
}

Kernel choose(const char* dtype, const char* op) {
  if (is(dtype, "bool")) {
    return bitwise(is(op, "sum") || is(op, "max") ? "bor" : is(op, "prod") || is(op, "min") ? "band" : op);
  }
  if (is(dtype, "int8")) return integer<int8_t, uint8_t>(op);
  if (is(dtype, "int16")) return integer<int16_t, uint16_t>(op);
  if (is(dtype, "int32")) return integer<int32_t, uint32_t>(op);
  if (is(dtype, "int64")) return integer<int64_t, uint64_t>(op);
  if (is(dtype, "uint8")) return integer<uint8_t, uint8_t>(op);
  if (is(dtype, "uint16")) return integer<uint16_t, uint16_t>(op);
  if (is(dtype, "uint32")) return integer<uint32_t, uint32_t>(op);
  if (is(dtype, "uint64")) return integer<uint64_t, uint64_t>(op);
  if (is(dtype, "float16")) return floating<Float16>(op);
  if (is(dtype, "bfloat16")) return floating<BFloat16>(op);
  if (is(dtype, "float32")) return floating<Native<float>>(op);
  if (is(dtype, "float64")) return floating<Native<double>>(op);
  if (is(dtype, "complex64")) return complex<float>(op);
  if (is(dtype, "complex128")) return complex<double>(op);
  return nullptr;
}

}  // namespace
}  // namespace aiocoll
