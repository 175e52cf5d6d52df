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

template <int kLanes, typename Element>
void add_products(typename VectorOf<kLanes>::Type& sums, const float* x, const Element* w) {
  using Vector = VectorOf<kLanes>::Type;
  alignas(64) std::array<float, kLanes> wide;
#pragma omp simd simdlen(kLanes)
  for (int lane = 0; lane < kLanes; ++lane) wide[lane] = widen(w[lane]);
  sums += *reinterpret_cast<const Vector*>(x) * *reinterpret_cast<const Vector*>(wide.data());
}

// Each column is contiguous. Four at once hide the latency of each sum.
template <int kLanes, typename Element>
void add_dot_products(const float* x, const Element* matrix, int64_t stride, int64_t depth,
                      int64_t columns, double* totals) {
  constexpr int64_t kAtOnce = 4;
  // A cache line of the matrix, or more.
  constexpr int64_t kStep = 32;
  const int64_t ahead = std::max<int64_t>(kAtOnce * stride, kBytesAhead / sizeof(Element));
  const int64_t whole = depth / kStep * kStep;
  for (int64_t j = 0; j < columns; j += kAtOnce) {
    const Element* rows[kAtOnce];
    for (int64_t i = 0; i < kAtOnce; ++i) rows[i] = matrix + std::min(j + i, columns - 1) * stride;
    typename VectorOf<kLanes>::Type sums[kAtOnce] = {};
    for (int64_t k = 0; k < whole; k += kStep) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kAtOnce; ++i) {
        for (size_t line = 0; line < kStep; line += 64 / sizeof(Element))
          __builtin_prefetch(rows[i] + ahead + k + line);
#pragma GCC unroll 4
        for (int64_t part = k; part < k + kStep; part += kLanes)
          add_products<kLanes>(sums[i], x + part, rows[i] + part);
      }
    }
    for (int64_t i = 0; i < std::min(kAtOnce, columns - j); ++i) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int lane = 0; lane < kLanes; ++lane) sum += sums[i][lane];
      for (int64_t k = whole; k < depth; ++k) sum += x[k] * widen(rows[i][k]);
      totals[j + i] += sum;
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
