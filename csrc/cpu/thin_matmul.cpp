// Float32 products of a few vectors with a matrix. Blocks of terms are added in float32 and the
// blocks in float64, so that the error does not grow with the length.
#include <array>

#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

// One vector, its matrix, and their product.
struct VectorMatmul {
  const float* vector;
  const float* matrix;
  float* result;
  int64_t depth;
  int64_t width;
};

// The matrix is [width, depth]. Four rows at once hide the latency of each sum.
TORCH_PJRT_WIDELY_VECTORIZED void multiply_by_rows(const VectorMatmul& product, Range rows) {
  constexpr int64_t kBlock = 1024;
  const int64_t depth = product.depth;
  const float* const x = product.vector;
  int64_t row = rows.start;
  for (; row + 4 <= rows.end(); row += 4) {
    const float* const w = product.matrix + row * depth;
    std::array<double, 4> totals{};
    for (int64_t start = 0; start < depth; start += kBlock) {
      const int64_t end = std::min(start + kBlock, depth);
      float a = 0;
      float b = 0;
      float c = 0;
      float d = 0;
#pragma omp simd reduction(+ : a, b, c, d)
      for (int64_t k = start; k < end; ++k) {
        a += x[k] * w[k];
        b += x[k] * w[depth + k];
        c += x[k] * w[2 * depth + k];
        d += x[k] * w[3 * depth + k];
      }
      totals = {totals[0] + a, totals[1] + b, totals[2] + c, totals[3] + d};
    }
    for (int i = 0; i < 4; ++i) product.result[row + i] = static_cast<float>(totals[i]);
  }
  for (; row < rows.end(); ++row) {
    const float* const w = product.matrix + row * depth;
    product.result[row] =
        static_cast<float>(sum_over(depth, [&](int64_t k) { return x[k] * w[k]; }));
  }
}

constexpr int64_t kMostColumns = 1024;

// The matrix is [depth, width].
TORCH_PJRT_WIDELY_VECTORIZED void multiply_by_columns(const VectorMatmul& product, Range columns) {
  constexpr int64_t kBlock = 128;
  const int64_t width = product.width;
  alignas(64) std::array<float, kMostColumns> sums;
  alignas(64) std::array<double, kMostColumns> totals;
  std::fill_n(totals.begin(), columns.size, 0);
  for (int64_t start = 0; start < product.depth; start += kBlock) {
    const int64_t end = std::min(start + kBlock, product.depth);
    std::fill_n(sums.begin(), columns.size, 0);
    int64_t k = start;
    for (; k + 4 <= end; k += 4) {
      const float* const x = product.vector + k;
      const float* const w = product.matrix + k * width + columns.start;
#pragma omp simd
      for (int64_t j = 0; j < columns.size; ++j) {
        sums[j] +=
            x[0] * w[j] + x[1] * w[width + j] + x[2] * w[2 * width + j] + x[3] * w[3 * width + j];
      }
    }
    for (; k < end; ++k) {
      const float* const w = product.matrix + k * width + columns.start;
      for (int64_t j = 0; j < columns.size; ++j) sums[j] += product.vector[k] * w[j];
    }
    for (int64_t j = 0; j < columns.size; ++j) totals[j] += sums[j];
  }
  for (int64_t j = 0; j < columns.size; ++j)
    product.result[columns.start + j] = static_cast<float>(totals[j]);
}

// ([batch, vector, depth], matrices) -> [batch, vector, width]. The configuration says whether the
// matrices are [batch, depth, width], and not [batch, width, depth].
void thin_matmul(const KernelCall& call) {
  constexpr int64_t kCachedElements = int64_t{1} << 16;
  const std::span<const int64_t> dims = call.operand(0).dims;
  const int64_t vectors = dims[1];
  const int64_t depth = dims[2];
  const int64_t width = call.result(0).dims[2];
  const bool by_columns = call.config[0] != 0;
  const float* const left = floats(call.operand(0));
  const float* const right = floats(call.operand(1));
  float* const result = floats(call.result(0));
  const int64_t threads = threads_for(call, dims[0] * depth * width * kElementCost / 2);
  // A band of rows stays in the cache from one vector to the next.
  const int64_t most = by_columns ? kMostColumns : std::max<int64_t>(kCachedElements / depth, 16);
  const int64_t bands = parts_in(parts_in(width, most), threads) * threads;
  for_each_task(call, threads, dims[0] * bands, [&](int64_t task) {
    const int64_t index = task / bands;
    const Range band = Range::part(task % bands, bands, width, 16);
    for (int64_t i = index * vectors; i < (index + 1) * vectors; ++i) {
      const VectorMatmul one{left + i * depth, right + index * depth * width, result + i * width,
                             depth, width};
      by_columns ? multiply_by_columns(one, band) : multiply_by_rows(one, band);
    }
  });
}

}  // namespace

const Kernel kThinMatmul{"torch_pjrt.thin_matmul", {f32(3), f32(3)}, {f32(3)}, thin_matmul};

}  // namespace torch_pjrt::cpu
