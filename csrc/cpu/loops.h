// Pieces of loops that the compiler vectorizes, for each of several instruction sets.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "cpu/kernel.h"

#ifdef __x86_64__
#define TORCH_PJRT_VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default")))
// For loops that are long enough to fill AVX-512's registers.
#define TORCH_PJRT_WIDELY_VECTORIZED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define TORCH_PJRT_VECTORIZED
#define TORCH_PJRT_WIDELY_VECTORIZED
#endif

namespace torch_pjrt::cpu {

inline float* floats(const Array& array) { return static_cast<float*>(array.data); }

// Within two units in the last place. The C library's would keep a loop from being vectorized.
[[gnu::always_inline]] inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const float rounded = x * std::numbers::log2e_v<float> + kRounder;
  const float twos = rounded - kRounder;
  const float rest = x - twos * 0.693359375F + twos * 2.12194440e-4F;
  // Written out, since GCC does not always unroll a loop over the terms in time to vectorize.
  const float high = ((rest * (1.0F / 5040) + 1.0F / 720) * rest + 1.0F / 120) * rest + 1.0F / 24;
  const float series = (((high * rest + 1.0F / 6) * rest + 0.5F) * rest + 1) * rest + 1;
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23);
  const float bounded = x > 88.37F ? HUGE_VALF : series * power;
  return x < -87.6F ? 0 : bounded;
}

[[gnu::always_inline]] inline float logistic(float x) { return 1 / (1 + exponential(-x)); }

// Near zero by its series, since the difference would lose digits.
[[gnu::always_inline]] inline float hyperbolic_tangent(float x) {
  const float square = x * x;
  const float series =
      (((square * (62.0F / 2835) - 17.0F / 315) * square + 2.0F / 15) * square - 1.0F / 3) * square;
  const float far = 1 - 2 / (exponential(2 * x) + 1);
  return square < 0.0625F ? x + x * series : far;
}

// In blocks, so that a long sum loses little.
template <typename Term>
[[gnu::always_inline]] inline double sum_over(int64_t count, const Term& term) {
  constexpr int64_t kBlock = 1024;
  double total = 0;
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t end = std::min(start + kBlock, count);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = start; i < end; ++i) sum += term(i);
    total += sum;
  }
  return total;
}

// In float64 throughout, where a sum of equal floats is exact and no square overflows.
template <typename Term>
[[gnu::always_inline]] inline double wide_sum_over(int64_t count, const Term& term) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

}  // namespace torch_pjrt::cpu
