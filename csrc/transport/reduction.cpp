#include "transport/reduction.h"

#include <algorithm>
#include <array>
#include <bit>
#include <complex>
#include <functional>
#include <type_traits>

namespace torch_pjrt::transport {
namespace {

struct BFloat16 {
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t to_nearest_even = wide + 0x7fff + (wide >> 16 & 1);
    bits = value == value ? to_nearest_even >> 16 : 0x7fc0;  // NOLINT(misc-redundant-expression)
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

using Sources = std::span<const std::byte* const>;

// The baseline's 128-bit vectors cannot keep up with memory. Only GCC can clone a primitive, and
// its choice of clone runs before a sanitizer is ready.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define WIDEST_VECTORS [[gnu::target_clones("avx2", "default")]]
#else
#define WIDEST_VECTORS
#endif

// Works a block at a time, in an accumulator that stays in the nearest cache.
template <typename Stored, typename Math, typename Combine, typename Finish = std::identity>
WIDEST_VECTORS void fold(Sources sources, std::span<std::byte> out, Combine combine,
                         Finish finish = {}) {
  constexpr size_t kBlock = 512;
  const size_t count = out.size() / sizeof(Stored);
  const auto source = [&](size_t rank) { return reinterpret_cast<const Stored*>(sources[rank]); };
  auto* results = reinterpret_cast<Stored*>(out.data());
  if (sources.size() == 2) {
    const Stored* first = source(0);
    const Stored* second = source(1);
    // The result is in a source's very place, or apart from both.
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (size_t i = 0; i < count; ++i)
      results[i] = Stored(finish(Math(combine(Math(first[i]), Math(second[i])))));
    return;
  }
  std::array<Math, kBlock> sums;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t length = std::min(kBlock, count - start);
    const Stored* first = source(0) + start;
    if (sources.size() == 1) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): these are numbers, and keep their sign.
      for (size_t i = 0; i < length; ++i) sums[i] = Math(first[i]);
    } else {
      const Stored* second = source(1) + start;
      for (size_t i = 0; i < length; ++i) sums[i] = combine(Math(first[i]), Math(second[i]));
    }
    for (size_t rank = 2; rank < sources.size(); ++rank) {
      const Stored* next = source(rank) + start;
      for (size_t i = 0; i < length; ++i) sums[i] = combine(sums[i], Math(next[i]));
    }
    for (size_t i = 0; i < length; ++i) results[start + i] = Stored(finish(sums[i]));
  }
}

// Integers are added and multiplied without a sign, since they are to wrap around.
template <typename T>
struct Wrapping : std::type_identity<T> {};
template <std::integral T>
struct Wrapping<T> : std::type_identity<std::conditional_t<sizeof(T) <= 4, uint32_t, uint64_t>> {};

template <typename Stored, typename Math = Stored>
void reduce_as(Reduction reduction, Sources sources, std::span<std::byte> out) {
  using Ring = typename Wrapping<Math>::type;
  if (reduction == Reduction::kSum) return fold<Stored, Ring>(sources, out, std::plus<>());
  if (reduction == Reduction::kProduct)
    return fold<Stored, Ring>(sources, out, std::multiplies<>());
  if constexpr (std::integral<Math>) {
    using Wide = std::conditional_t<std::is_signed_v<Math>, int64_t, uint64_t>;
    if (reduction == Reduction::kAnd) return fold<Stored, Math>(sources, out, std::bit_and<>());
    if (reduction == Reduction::kOr) return fold<Stored, Math>(sources, out, std::bit_or<>());
    if (reduction == Reduction::kXor) return fold<Stored, Math>(sources, out, std::bit_xor<>());
    if (reduction == Reduction::kAverage) {
      const auto ranks = static_cast<Wide>(sources.size());
      return fold<Stored, uint64_t>(sources, out, std::plus<>(), [ranks](uint64_t sum) {
        return static_cast<Wide>(sum) / ranks;
      });
    }
  } else if (reduction == Reduction::kAverage) {
    const auto ranks = static_cast<decltype(std::abs(Math()))>(sources.size());
    return fold<Stored, Math>(sources, out, std::plus<>(),
                              [ranks](Math sum) { return sum / ranks; });
  }
  if constexpr (std::is_arithmetic_v<Math>) {
    // NOLINTBEGIN(misc-redundant-expression): NaN wins, as in torch.minimum.
    if (reduction == Reduction::kMin) {
      return fold<Stored, Math>(sources, out,
                                [](Math a, Math b) { return ((a < b) | (a != a)) ? a : b; });
    }
    return fold<Stored, Math>(sources, out,
                              [](Math a, Math b) { return ((a > b) | (a != a)) ? a : b; });
    // NOLINTEND(misc-redundant-expression)
  }
}

Reduction as_logical(Reduction reduction) {
  if (reduction == Reduction::kSum || reduction == Reduction::kMax) return Reduction::kOr;
  if (reduction == Reduction::kProduct || reduction == Reduction::kMin) return Reduction::kAnd;
  return reduction;
}

}  // namespace

bool can_reduce(Reduction reduction, DType dtype) {
  if (reduction >= Reduction::kAnd) return !is_inexact(dtype);
  if (reduction >= Reduction::kMin) return !is_complex(dtype);
  return reduction != Reduction::kAverage || dtype != DType::kBool;
}

void reduce(Reduction reduction, DType dtype, Sources sources, std::span<std::byte> out) {
  using Kernel = void (*)(Reduction, Sources, std::span<std::byte>);
  static constexpr std::array<Kernel, 15> kByDType = {reduce_as<uint8_t>,
                                                      reduce_as<int8_t>,
                                                      reduce_as<int16_t>,
                                                      reduce_as<int32_t>,
                                                      reduce_as<int64_t>,
                                                      reduce_as<uint8_t>,
                                                      reduce_as<uint16_t>,
                                                      reduce_as<uint32_t>,
                                                      reduce_as<uint64_t>,
                                                      reduce_as<_Float16, float>,
                                                      reduce_as<BFloat16, float>,
                                                      reduce_as<float>,
                                                      reduce_as<double>,
                                                      reduce_as<std::complex<float>>,
                                                      reduce_as<std::complex<double>>};
  kByDType.at(static_cast<size_t>(dtype))(dtype == DType::kBool ? as_logical(reduction) : reduction,
                                          sources, out);
}

}  // namespace torch_pjrt::transport
