// Code that is written once over a type of vector, and runs with the widest that the CPU has.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>

namespace torch_pjrt::cpu {

using Eight = float __attribute__((vector_size(32), aligned(4)));
using Sixteen = float __attribute__((vector_size(64), aligned(4)));

// A template's argument would lose the alignment, so code is given the number of lanes.
template <int kLanes>
struct VectorOf {
  using Type = Eight;
  using Words = int32_t __attribute__((vector_size(32), aligned(1), may_alias));
};
template <>
struct VectorOf<16> {
  using Type = Sixteen;
  using Words = int32_t __attribute__((vector_size(64), aligned(1), may_alias));
};

inline float sum_of_lanes(const Eight& x) {
  const auto four =
      __builtin_shufflevector(x, x, 0, 1, 2, 3) + __builtin_shufflevector(x, x, 4, 5, 6, 7);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

inline float sum_of_lanes(const Sixteen& x) {
  return sum_of_lanes(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7) +
                      __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15));
}

// Gives each lane the entry at its own index.
template <int kLanes>
void look_up(const std::array<float, 16>& table, const typename VectorOf<kLanes>::Words& indices,
             typename VectorOf<kLanes>::Type& entries) {
#ifdef __clang__
  for (int i = 0; i < kLanes; ++i) entries[i] = table[indices[i]];
#else
  using Vector = VectorOf<kLanes>::Type;
  const Vector* const parts = reinterpret_cast<const Vector*>(table.data());
  if constexpr (kLanes == 16) {
    entries = __builtin_shuffle(parts[0], indices);
  } else {
    entries = __builtin_shuffle(parts[0], parts[1], indices);
  }
#endif
}

#ifdef __x86_64__
#define TORCH_PJRT_AVX512 "avx2,fma,avx512f,avx512vl,avx512bw,avx512dq"

inline bool has_avx512() {
  // ATen's switch, which lets a test reach the narrower code.
  static const bool has =
      __builtin_cpu_supports("avx512vl") && std::getenv("ATEN_CPU_CAPABILITY") == nullptr;
  return has;
}

inline bool has_bfloat16_pairs() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

template <typename Work>
[[gnu::target(TORCH_PJRT_AVX512), gnu::flatten]] void with_avx512(const Work& work) {
  work.template operator()<16>();
}

template <typename Work>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(const Work& work) {
  work.template operator()<8>();
}
#else
inline bool has_avx512() { return false; }
inline bool has_bfloat16_pairs() { return false; }
#endif

// `work` is a lambda with the number of lanes for a template parameter. All that it calls is
// inlined, and so compiled for the same instructions.
template <typename Work>
void with_widest_vectors(const Work& work) {
#ifdef __x86_64__
  if (has_avx512()) return with_avx512(work);
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
#endif
  work.template operator()<8>();
}

}  // namespace torch_pjrt::cpu
