#include "kernels/codec_loops.h"

namespace aiocoll {

#if defined(__x86_64__)
static const bool kHasAvx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"));
#endif

Kernel find_portable_kernel(const char* dtype, const char* op) { return choose(dtype, op); }

Kernel find_kernel(const char* dtype, const char* op) {
#if defined(__x86_64__)
  if (kHasAvx2) return find_avx2_kernel(dtype, op);
#endif
  return find_portable_kernel(dtype, op);
}

const Codec* find_portable_codec(const char* name) { return choose_codec(name); }

const Codec* find_codec(const char* name) {
#if defined(__x86_64__)
  if (kHasAvx2) return find_avx2_codec(name);
#endif
  return find_portable_codec(name);
}

void copy_bytes(char* to, const char* from, size_t size, [[maybe_unused]] bool streaming) {
#if defined(__x86_64__)
  // At these sizes glibc copies with `rep movsb`, which on AMD's Zen 3 runs at a fifteenth of its speed when the target
  // lies a few bytes further into its page than the source: just where NumPy's arrays lie, against a segment.
  const size_t lead = (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % 4096;
  if (kHasAvx2 && size >= 2048 && (streaming || (lead > 0 && lead < 32)))
    return copy_with_avx2(to, from, size, streaming);
#endif
  std::memcpy(to, from, size);
}

}  // namespace aiocoll
