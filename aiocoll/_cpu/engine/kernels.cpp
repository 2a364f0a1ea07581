#include "kernel_loops.h"

namespace aiocoll {

Kernel find_portable_kernel(const char* dtype, const char* op) { return choose(dtype, op); }

Kernel find_kernel(const char* dtype, const char* op) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) return find_avx2_kernel(dtype, op);
#endif
  return find_portable_kernel(dtype, op);
}

}  // namespace aiocoll
