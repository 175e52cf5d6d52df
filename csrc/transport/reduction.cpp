#include "transport/reduction.h"

#include <algorithm>
#include <array>
#include <bit>
#include <complex>
#include <functional>
#include <tuple>
#include <type_traits>

namespace torch_pjrt::transport {
namespace {

#ifdef __aarch64__
using Half = __fp16;  // There, GCC 12 has no _Float16 in C++.
#else
using Half = _Float16;
#endif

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

template <typename Stored, typename Math>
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

template <typename Stored>
constexpr bool kIsHalf = std::is_same_v<Stored, Half> || std::is_same_v<Stored, BFloat16>;

template <typename Stored>
using Widened = std::conditional_t<
    kIsHalf<Stored>, float,
    std::conditional_t<!std::integral<Stored>, Stored,
                       std::conditional_t<std::is_signed_v<Stored>, int64_t, uint64_t>>>;

template <typename Number>
struct RealOf : std::type_identity<Number> {};
template <typename Real>
struct RealOf<std::complex<Real>> : std::type_identity<Real> {};

template <typename Visit>
void with_element_type(DType dtype, Visit visit) {
  // In the order of DType.
  using Types =
      std::tuple<uint8_t, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
                 Half, BFloat16, float, double, std::complex<float>, std::complex<double>>;
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    ((Index == static_cast<size_t>(dtype)
          ? visit.template operator()<std::tuple_element_t<Index, Types>>()
          : void()),
     ...);
  }(std::make_index_sequence<std::tuple_size_v<Types>>());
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
  if (dtype == DType::kBool) reduction = as_logical(reduction);
  with_element_type(dtype, [&]<typename Stored>() {
    reduce_as<Stored, std::conditional_t<kIsHalf<Stored>, float, Stored>>(reduction, sources, out);
  });
}

Reducer::Reducer(Reduction reduction, DType dtype, int64_t ranks)
    : dtype_(dtype), partial_reduction_(reduction), partial_dtype_(dtype) {
  // Two arrays are reduced in one step, with no partial result.
  if (ranks == 2 || reduction >= Reduction::kMin) return;
  if (is_half(dtype)) partial_dtype_ = DType::kF32;
  if (reduction != Reduction::kAverage) return;
  partial_reduction_ = Reduction::kSum;
  divisor_ = ranks;
  if (!is_inexact(dtype)) partial_dtype_ = DType::kI64;  // Its sums have uint64's bits too.
}

void Reducer::widen(const std::byte* input, int64_t count, std::byte* partial) const {
  with_element_type(dtype_, [&]<typename Stored>() {
    std::transform(reinterpret_cast<const Stored*>(input),
                   reinterpret_cast<const Stored*>(input) + count,
                   reinterpret_cast<Widened<Stored>*>(partial),
                   [](Stored value) { return Widened<Stored>(value); });
  });
}

void Reducer::finish(Sources partials, int64_t count, std::byte* spare, std::byte* out) const {
  const bool is_final = partial_dtype_ == dtype_ && divisor_ == 1;
  reduce(partial_reduction_, partial_dtype_, partials,
         {is_final ? out : spare, static_cast<size_t>(count * size_of(partial_dtype_))});
  if (is_final) return;
  with_element_type(dtype_, [&]<typename Stored>() {
    using Wide = Widened<Stored>;
    std::transform(reinterpret_cast<const Wide*>(spare),
                   reinterpret_cast<const Wide*>(spare) + count, reinterpret_cast<Stored*>(out),
                   [divisor = divisor_](Wide total) {
                     return Stored(total / static_cast<typename RealOf<Wide>::type>(divisor));
                   });
  });
}

}  // namespace torch_pjrt::transport
