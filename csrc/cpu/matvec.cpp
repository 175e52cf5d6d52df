#include "cpu/matvec.h"

#include <algorithm>
#include <array>

#include "cpu/elements.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

constexpr int64_t kMatvecDepth = 4096;
// The processor's own prefetcher stops at each page, and short rows give it no run-up.
constexpr int64_t kBytesAhead = 4096;

// A vector of 32-bit words holds several narrow elements in each. Widening element `part` of every
// word needs no shuffle.
template <int kLanes, typename Element>
void widen_part(const Element* elements, int part, typename VectorOf<kLanes>::Type& wide) {
  using Vector = VectorOf<kLanes>::Type;
  using Words = VectorOf<kLanes>::Words;
  const Words words = *reinterpret_cast<const Words*>(elements);
  if constexpr (std::is_same_v<Element, float>) {
    wide = reinterpret_cast<Vector>(words);
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    wide = reinterpret_cast<Vector>(part == 0 ? words << 16 : words & ~0xffff);
  } else if constexpr (std::is_same_v<Element, int8_t>) {
    wide = __builtin_convertvector(words << (24 - 8 * part) >> 24, Vector);
  } else {
    Vector each{};
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane)
      each[lane] = widen(static_cast<Float16>(words[lane] >> 16 * part));
    wide = each;
  }
}

// Each column is contiguous. Four at once hide the latency of each sum.
template <int kLanes, typename Element>
void add_dot_products(const float* x, const Element* matrix, int64_t stride, int64_t depth,
                      int64_t columns, double* totals) {
  using Vector = VectorOf<kLanes>::Type;
  constexpr int64_t kAtOnce = 4;
  constexpr int kParts = 4 / sizeof(Element);
  constexpr int64_t kStep = int64_t{kLanes} * kParts;
  const int64_t ahead = std::max<int64_t>(kAtOnce * stride, kBytesAhead / sizeof(Element));
  const int64_t whole = depth / kStep * kStep;
  alignas(64) std::array<float, kMatvecDepth> by_parts;
  for (int64_t k = 0; k < whole; k += kStep) {
    for (int64_t i = 0; i < kStep; ++i) by_parts[k + i % kParts * kLanes + i / kParts] = x[k + i];
  }
  for (int64_t j = 0; j < columns; j += kAtOnce) {
    const Element* rows[kAtOnce];
    Vector sums[kAtOnce];
#pragma GCC unroll 4
    for (int64_t i = 0; i < kAtOnce; ++i) {
      rows[i] = matrix + std::min(j + i, columns - 1) * stride;
      sums[i] = Vector{};
    }
    for (int64_t k = 0; k < whole; k += kStep) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kAtOnce; ++i) {
        __builtin_prefetch(rows[i] + ahead + k);
#pragma GCC unroll 4
        for (int part = 0; part < kParts; ++part) {
          Vector wide;
          widen_part<kLanes>(rows[i] + k, part, wide);
          sums[i] += wide * reinterpret_cast<const Vector*>(&by_parts[k])[part];
        }
      }
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kAtOnce; ++i) {
      float sum = sum_of_lanes(sums[i]);
      for (int64_t k = whole; k < depth; ++k) sum += x[k] * widen(rows[i][k]);
      if (j + i < columns) totals[j + i] += sum;
    }
  }
}

// Each row is contiguous.
template <typename Element>
void add_scaled_rows(const float* x, const Element* matrix, int64_t stride, int64_t depth,
                     int64_t columns, double* totals) {
  constexpr int64_t kBlock = 128;
  alignas(64) std::array<float, kMostMatvecColumns> sums;
  for (int64_t start = 0; start < depth; start += kBlock) {
    const int64_t end = std::min(start + kBlock, depth);
    std::fill_n(sums.begin(), columns, 0);
    int64_t k = start;
    for (; k + 4 <= end; k += 4) {
      const Element* const w = matrix + k * stride;
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) {
        sums[j] += x[k] * widen(w[j]) + x[k + 1] * widen(w[stride + j]) +
                   x[k + 2] * widen(w[2 * stride + j]) + x[k + 3] * widen(w[3 * stride + j]);
      }
    }
    for (; k < end; ++k) {
      for (int64_t j = 0; j < columns; ++j) sums[j] += x[k] * widen(matrix[k * stride + j]);
    }
    for (int64_t j = 0; j < columns; ++j) totals[j] += sums[j];
  }
}

}  // namespace

void multiply_vector(Matrix vector, Matrix matrix, int64_t depth, int64_t columns, float* result) {
  alignas(64) std::array<float, kMatvecDepth> x;
  alignas(64) std::array<double, kMostMatvecColumns> totals;
  std::fill_n(totals.begin(), columns, 0);
  for (int64_t start = 0; start < depth; start += kMatvecDepth) {
    const int64_t count = std::min(kMatvecDepth, depth - start);
    widen_block(vector.from(0, start), 1, count, x.data(), count);
    with_elements(matrix.from(start, 0).data, matrix.dtype, [&](const auto* first) {
      with_widest_vectors([&]<int kLanes> {
        matrix.row == 1
            ? add_dot_products<kLanes>(x.data(), first, matrix.column, count, columns,
                                       totals.data())
            : add_scaled_rows(x.data(), first, matrix.row, count, columns, totals.data());
      });
    });
  }
  std::copy_n(totals.begin(), columns, result);
}

}  // namespace torch_pjrt::cpu
