// A thread can be told to flush denormals to zero, to round another way or to trap, as by torch.set_flush_denormal or
// by loading a library built with -ffast-math. Ranks must get the same bits whatever their callers have set.
#pragma once

#include <cfenv>
#include <cstdint>

namespace aiocoll {

// Has this thread compute as IEEE 754 does by default, until it is destroyed.
class StandardFloatMode {
 public:
  StandardFloatMode(const StandardFloatMode&) = delete;
#if defined(__x86_64__) || defined(__aarch64__)
  // <cfenv> costs as much as a small reduction, so these look at the control register first.
  StandardFloatMode() : callers_(read()) {
    if (differs()) write(kStandard);
  }
  ~StandardFloatMode() {
    if (differs()) write(callers_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kStandard = 0x1f80, kStatusFlags = 0x3f;
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#else
  static constexpr uint64_t kStandard = 0, kStatusFlags = 0;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  bool differs() const { return (callers_ & ~kStatusFlags) != kStandard; }
  const uint64_t callers_;
#else
  StandardFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
#endif
};

}  // namespace aiocoll
