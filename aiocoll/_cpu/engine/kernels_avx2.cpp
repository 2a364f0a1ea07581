// The same loops, compiled with AVX2 and F16C.
#if defined(__x86_64__)
#include "kernel_loops.h"

aiocoll::Kernel aiocoll::find_avx2_kernel(const char* dtype, const char* op) { return choose(dtype, op); }
#endif
