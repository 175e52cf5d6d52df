#include "cpu/gemm.h"

#include <array>
#include <cstdlib>
#include <memory>

namespace torch_pjrt::cpu {
namespace {

// The sums that wait for further depth stay in the second-level cache with the panel.
constexpr int64_t kMostRows = 24 * kBlockRows;

constexpr int64_t kLine = 64 / sizeof(float);
constexpr int64_t kTermsPerFetch = 4;
// A panel is larger than the first-level cache, so it is fetched this far ahead.
constexpr int64_t kTermsAhead = 8;

using Eight = float __attribute__((vector_size(32), aligned(4)));
using Sixteen = float __attribute__((vector_size(64), aligned(4)));

struct alignas(64) Buffers {
  std::array<float, kBlockRows * kBufferRow> left;
  std::array<float, kBlockDepth * kPanel> right;
  std::array<float, kMostRows * kPanel> sums;
};

// Rows past the last repeat it, and are not stored.
template <typename Vector, int kVectors>
[[gnu::always_inline]] inline void multiply_tile(const Block& block, int64_t row, int64_t column) {
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(float);
  float* const out = block.sums + row * block.sums_row + column;
  const float* lefts[kTileRows];
  Vector sums[kTileRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
    lefts[i] = block.left.data + std::min(row + i, block.rows - 1) * block.left.row;
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Vector{};
  }
  const float* right = block.right + column;
  const int64_t step = block.left.column;
  int64_t at = 0;
  const auto add_term = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] += lefts[i][at] * *reinterpret_cast<const Vector*>(right + j * kLanes);
      }
    }
    for (int64_t j = 0; j < kVectors * kLanes; j += kLine)
      __builtin_prefetch(right + kTermsAhead * kPanel + j);
    right += kPanel;
  };
  const auto add_terms_fetching = [&](const float* line) __attribute__((always_inline)) {
    __builtin_prefetch(line, 0, 2);
#pragma GCC unroll 1
    for (const int64_t end = at + kTermsPerFetch * step; at != end; at += step) add_term();
  };
  const int64_t rows = std::min(kTileRows, block.rows - row);
  if (block.prefetches != nullptr) {
    constexpr int64_t kLines = kVectors * kLanes / kLine;
    int64_t fetches = block.depth / kTermsPerFetch;

    for (int64_t i = 0; i < rows * kLines && fetches > 0; ++i, --fetches)
      add_terms_fetching(out + i / kLines * block.sums_row + i % kLines * kLine);
    for (const float* line : block.prefetches->take(fetches)) add_terms_fetching(line);
  }
  for (const int64_t end = block.depth * step; at != end; at += step) add_term();
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
    if (i == rows) break;
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      Vector& sum = *reinterpret_cast<Vector*>(out + i * block.sums_row + j * kLanes);
      sum = block.is_first ? sums[i][j] : sum + sums[i][j];
    }
  }
}

TORCH_PJRT_VECTORIZED void multiply_narrow(const Block& block) {
  for (int64_t row = 0; row < block.rows; row += kTileRows) {
    for (int64_t column = 0; column < block.columns; column += 16)
      multiply_tile<Eight, 2>(block, row, column);
  }
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] void multiply_wide(const Block& block) {
  for (int64_t row = 0; row < block.rows; row += kTileRows) {
    if (block.columns > 32) {
      multiply_tile<Sixteen, 4>(block, row, 0);
    } else if (block.columns > 16) {
      multiply_tile<Sixteen, 2>(block, row, 0);
    } else {
      multiply_tile<Sixteen, 1>(block, row, 0);
    }
  }
}
#endif

[[gnu::always_inline]] inline void transpose_eight(const float* from, int64_t from_row, float* to,
                                                   int64_t to_row) {
  Eight a[8];
  Eight b[8];
  for (int i = 0; i < 8; ++i) a[i] = *reinterpret_cast<const Eight*>(from + i * from_row);
  for (int i = 0; i < 8; i += 2) {
    b[i] = __builtin_shufflevector(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    b[i + 1] = __builtin_shufflevector(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (int i = 0; i < 8; i += 4) {
    for (int j = 0; j < 2; ++j) {
      a[i + 2 * j] = __builtin_shufflevector(b[i + j], b[i + j + 2], 0, 1, 8, 9, 4, 5, 12, 13);
      a[i + 2 * j + 1] =
          __builtin_shufflevector(b[i + j], b[i + j + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
  }
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<Eight*>(to + i * to_row) =
        __builtin_shufflevector(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    *reinterpret_cast<Eight*>(to + (i + 4) * to_row) =
        __builtin_shufflevector(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

TORCH_PJRT_VECTORIZED void copy_by_eights(Strided from, int64_t rows, int64_t columns, float* to,
                                          int64_t to_row) {
  const int64_t whole_columns = columns / 8 * 8;
  const int64_t whole_rows = from.column == 1 ? rows : rows / 8 * 8;
  if (from.column == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < whole_columns; j += 8) {
        *reinterpret_cast<Eight*>(to + i * to_row + j) =
            *reinterpret_cast<const Eight*>(from.data + i * from.row + j);
      }
    }
  } else if (to_row == kPanel) {  // Whichever side is the large one is passed through in order.
    for (int64_t j = 0; j < whole_columns; j += 8) {
      for (int64_t i = 0; i < whole_rows; i += 8)
        transpose_eight(from.from(i, j).data, from.column, to + i * to_row + j, to_row);
    }
  } else {
    for (int64_t i = 0; i < whole_rows; i += 8) {
      for (int64_t j = 0; j < whole_columns; j += 8)
        transpose_eight(from.from(i, j).data, from.column, to + i * to_row + j, to_row);
    }
  }
  for (int64_t i = whole_columns == columns ? whole_rows : 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      to[i * to_row + j] = *from.from(i, j).data;
  }
}

void multiply_panel(const Matmul& product, Range rows, Range columns, int64_t depth,
                    Buffers& buffers) {
  const int64_t layers = (depth + kBlockDepth - 1) / kBlockDepth;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const Range inner = Range::part(layer, layers, depth, 8);
    product.pack_right(inner, columns, buffers.right.data());
    for (int64_t row = 0; row < rows.size; row += kBlockRows) {
      const Range some{rows.start + row, std::min(kBlockRows, rows.size - row)};
      float* const sums = buffers.sums.data() + (layers == 1 ? 0 : row * kPanel);
      multiply_block({product.left(some, inner, buffers.left.data()), buffers.right.data(), sums,
                      some.size, columns.size, inner.size, layer == 0});
      if (layer == layers - 1) product.store(some, columns, sums);
    }
  }
}

}  // namespace

void PrefetchList::add(Strided block, int64_t rows, int64_t columns) {
  if (block.column != 1) {
    block = block.transposed();
    std::swap(rows, columns);
  }
  size_t next = lines_.size();
  lines_.resize(next + rows * parts_in(columns, kLine));
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLine) lines_[next++] = block.data + i * block.row + j;
  }
}

void multiply_block(const Block& block) {
#ifdef __x86_64__
  // ATen's switch, which lets a test reach the narrower code.
  static const bool is_wide =
      __builtin_cpu_supports("avx512f") && std::getenv("ATEN_CPU_CAPABILITY") == nullptr;
  if (is_wide) {
    multiply_wide(block);
    return;
  }
#endif
  multiply_narrow(block);
}

void multiply(const Matmul& product, Range rows, Range columns, int64_t depth) {
  thread_local const auto buffers = std::make_unique<Buffers>();
  for (int64_t row = rows.start; row < rows.end(); row += kMostRows) {
    for (int64_t column = columns.start; column < columns.end(); column += kPanel) {
      multiply_panel(product, {row, std::min(kMostRows, rows.end() - row)},
                     {column, std::min(kPanel, columns.end() - column)}, depth, *buffers);
    }
  }
}

void copy_block(Strided from, int64_t rows, int64_t columns, float* to, int64_t to_row) {
  copy_by_eights(from, rows, columns, to, to_row);
}

Strided block_of(Strided matrix, Range rows, Range depth, float* buffer) {
  const Strided block = matrix.from(rows.start, depth.start);
  if (matrix.column <= kPanel) return block;
  copy_block(block.transposed(), depth.size, rows.size, buffer, kBlockRows);
  return {buffer, 1, kBlockRows};
}

void for_each_region(const KernelCall& call, int64_t batch, int64_t rows, int64_t columns,
                     int64_t depth, int64_t widest,
                     const std::function<void(int64_t, Range, Range)>& work) {
  const int64_t threads = threads_for(call, batch * rows * std::max<int64_t>(columns, 16) * depth);
  const int64_t panels = parts_in(columns, kPanel);
  int64_t across = parts_in(panels, widest);
  int64_t down = 1;
  // Each region reads its operands again, so there are no more than balance needs.
  while (batch * across * down % threads != 0 && batch * across * down <= 4 * threads) {
    const bool is_wide = columns / across >= rows / down && panels % (across + 1) == 0;
    ++(is_wide ? across : down);
  }
  for_each_task(call, threads, batch * across * down, [&](int64_t task) {
    work(task / down / across, Range::part(task % down, down, rows, kTileRows),
         Range::part(task / down % across, across, columns, kPanel));
  });
}

}  // namespace torch_pjrt::cpu
