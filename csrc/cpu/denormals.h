#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace torch_pjrt::cpu {

// While it lives, this thread reads and writes denormals as zero, as XLA's threads always do.
class ScopedFlushDenormals {
 public:
  ScopedFlushDenormals() { set_mode(before_ | kFlush); }
  ScopedFlushDenormals(const ScopedFlushDenormals&) = delete;
  ScopedFlushDenormals& operator=(const ScopedFlushDenormals&) = delete;
  ~ScopedFlushDenormals() { set_mode(before_); }

 private:
#ifdef __x86_64__
  static constexpr unsigned long kFlush = 0x8040;
  static unsigned long mode() { return _mm_getcsr(); }
  static void set_mode(unsigned long bits) { _mm_setcsr(bits); }
#else
  static constexpr unsigned long kFlush = 1 << 24;
  static unsigned long mode() {
    unsigned long bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(unsigned long bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#endif

  unsigned long before_ = mode();
};

}  // namespace torch_pjrt::cpu
