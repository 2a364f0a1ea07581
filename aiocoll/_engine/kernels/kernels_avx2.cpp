// The same loops, compiled with AVX2 and F16C.
#if defined(__x86_64__)
#include "kernels/codec_loops.h"

aiocoll::Kernel aiocoll::find_avx2_kernel(const char* dtype, const char* op) { return choose(dtype, op); }

const aiocoll::Codec* aiocoll::find_avx2_codec(const char* name) { return choose_codec(name); }

void aiocoll::copy_with_avx2(char* to, const char* from, size_t size, bool streaming) {
  constexpr size_t kLine = 64;
  size_t at = -reinterpret_cast<uintptr_t>(to) % kLine;
  std::memcpy(to, from, at);
  const auto lines = [&](auto put) {
    for (; at + kLine <= size; at += kLine) {
      const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
      const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at + 32));
      put(reinterpret_cast<__m256i*>(to + at), low);
      put(reinterpret_cast<__m256i*>(to + at + 32), high);
    }
  };
  if (streaming) {
    lines([](__m256i* place, __m256i value) { _mm256_stream_si256(place, value); });
    _mm_sfence();
  } else {
    lines([](__m256i* place, __m256i value) { _mm256_store_si256(place, value); });
  }
  std::memcpy(to + at, from + at, size - at);
}
#endif
