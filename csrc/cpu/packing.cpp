#include "cpu/packing.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/elements.h"
#include "cpu/loops.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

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

// A last group that would be short overlaps the one before it.
TORCH_PJRT_VECTORIZED void copy_by_eights(Strided from, int64_t rows, int64_t columns, float* to,
                                          int64_t to_row) {
  const auto start = [](int64_t at, int64_t size)
                         __attribute__((always_inline)) { return at + 8 <= size ? at : size - 8; };
  const auto transpose_at = [&](int64_t i, int64_t j) __attribute__((always_inline)) {
    transpose_eight(from.data + i + j * from.column, from.column, to + i * to_row + j, to_row);
  };
  if (columns < 8 || (from.column != 1 && rows < 8)) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j)
        to[i * to_row + j] = from.data[i * from.row + j * from.column];
    }
  } else if (from.column == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      const auto move = [&](int64_t j) __attribute__((always_inline)) {
        *reinterpret_cast<Eight*>(to + i * to_row + j) =
            *reinterpret_cast<const Eight*>(from.data + i * from.row + j);
      };
      for (int64_t j = 0; j + 8 < columns; j += 8) move(j);
      move(columns - 8);
    }
  } else if (to_row <= kPanel) {  // Whichever side is the large one is passed through in order.
    for (int64_t j = 0; j < columns; j += 8) {
      for (int64_t i = 0; i < rows; i += 8) transpose_at(start(i, rows), start(j, columns));
    }
  } else {
    for (int64_t i = 0; i < rows; i += 8) {
      for (int64_t j = 0; j < columns; j += 8) transpose_at(start(i, rows), start(j, columns));
    }
  }
}

#ifdef __x86_64__
// Four perfect shuffles transpose sixteen vectors. Each cache line is read or written at once.
void transpose_by_sixteens(Strided from, int64_t rows, int64_t columns, float* to, int64_t to_row) {
  const auto transpose_at = [=](int64_t i, int64_t j) {
    Sixteen a[16];
    Sixteen b[16];
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k)
      a[k] = *reinterpret_cast<const Sixteen*>(from.data + i + (j + k) * from.column);
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
      for (int64_t k = 0; k < 8; ++k) {
        b[2 * k] = __builtin_shufflevector(a[k], a[k + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21,
                                           6, 22, 7, 23);
        b[2 * k + 1] = __builtin_shufflevector(a[k], a[k + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28,
                                               13, 29, 14, 30, 15, 31);
      }
#pragma GCC unroll 16
      for (int k = 0; k < 16; ++k) a[k] = b[k];
    }
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) *reinterpret_cast<Sixteen*>(to + (i + k) * to_row + j) = a[k];
  };
  with_avx512([=]<int> {
    if (to_row <= kPanel) {
      for (int64_t j = 0; j < columns; j += 16) {
        for (int64_t i = 0; i < rows; i += 16) transpose_at(i, j);
      }
    } else {
      for (int64_t i = 0; i < rows; i += 16) {
        for (int64_t j = 0; j < columns; j += 16) transpose_at(i, j);
      }
    }
  });
}
#endif

template <int64_t kColumns>
void copy_whole_vectors(Strided from, int64_t rows, float* to, int64_t to_row) {
  with_widest_vectors([=]<int kLanes> {
    using Vector = VectorOf<kLanes>::Type;
    for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll 8
      for (int64_t j = 0; j < kColumns; j += kLanes) {
        *reinterpret_cast<Vector*>(to + i * to_row + j) =
            *reinterpret_cast<const Vector*>(from.data + i * from.row + j);
        if (j % 16 == 0) __builtin_prefetch(from.data + (i + 8) * from.row + j);
      }
    }
  });
}

void widen_rows(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_row) {
  with_elements(from.data, from.dtype, [&](const auto* data) {
    with_widest_vectors([&]<int> {
      const int64_t count = columns;
      for (int64_t i = 0; i < rows; ++i) {
        const auto* const in = data + i * from.row;
        float* const out = to + i * to_row;
#pragma omp simd
        for (int64_t j = 0; j < count; ++j) out[j] = widen(in[j]);
      }
    });
  });
}

// What must be both converted and transposed passes through a tile of this size.
constexpr int64_t kStagedRows = 16;
constexpr int64_t kStagedColumns = 256;
using Staged = std::array<float, kStagedRows * kStagedColumns>;

template <typename Work>
void for_each_staged(int64_t rows, int64_t columns, const Work& work) {
  alignas(64) Staged tile;
  for (int64_t i = 0; i < rows; i += kStagedRows) {
    for (int64_t j = 0; j < columns; j += kStagedColumns)
      work(i, j, std::min(kStagedRows, rows - i), std::min(kStagedColumns, columns - j),
           tile.data());
  }
}

void interleave_rows(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_row) {
  with_widest_vectors([&]<int> {
    const int64_t count = columns;
    for (int64_t i = 0; i < rows; i += 2) {
      const uint16_t* const low = static_cast<const uint16_t*>(from.data) + i * from.row;
      const uint16_t* const high = i + 1 < rows ? low + from.row : low;
      const uint32_t kept = i + 1 < rows ? 0xffffffff : 0xffff;
      float* const out = to + i / 2 * to_row;
#pragma omp simd
      for (int64_t j = 0; j < count; ++j)
        out[j] = std::bit_cast<float>((low[j] | static_cast<uint32_t>(high[j]) << 16) & kept);
    }
  });
}

void store_rows(Strided sums, int64_t rows, int64_t columns, const float* bias, const Array& to,
                int64_t start, int64_t to_row) {
  with_widest_vectors([&]<int> {
    const auto store = [&](auto* out, const auto& narrow) {
      const int64_t count = columns;
      const float* const added = bias;
      for (int64_t i = 0; i < rows; ++i, out += to_row) {
        const float* const in = sums.data + i * sums.row;
        if (added == nullptr) {
#pragma omp simd
          for (int64_t j = 0; j < count; ++j) out[j] = narrow(in[j]);
          continue;
        }
#pragma omp simd
        for (int64_t j = 0; j < count; ++j) out[j] = narrow(in[j] + added[j]);
      }
    };
    if (to.dtype == DType::kF32) return store(floats(to) + start, [](float x) { return x; });
    store(static_cast<BFloat16*>(to.data) + start, [](float x) { return to_bfloat16(x); });
  });
}

}  // namespace

void copy_block(Strided from, int64_t rows, int64_t columns, float* to, int64_t to_row) {
  if (from.column == 1 && columns == kPanel)
    return copy_whole_vectors<kPanel>(from, rows, to, to_row);
  if (from.column == 1 && columns == kBlockRows)
    return copy_whole_vectors<kBlockRows>(from, rows, to, to_row);
#ifdef __x86_64__
  if (from.column != 1 && rows % 16 == 0 && columns % 16 == 0 && has_avx512())
    return transpose_by_sixteens(from, rows, columns, to, to_row);
#endif
  copy_by_eights(from, rows, columns, to, to_row);
}

void widen_block(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_row) {
  if (from.dtype == DType::kF32) return copy_block(from.as_floats(), rows, columns, to, to_row);
  if (from.column == 1) return widen_rows(from, rows, columns, to, to_row);
  if (from.column == rows && rows * columns <= kStagedRows * kStagedColumns) {  // One short run.
    alignas(64) Staged tile;
    widen_rows(from.transposed(), 1, rows * columns, tile.data(), 0);
    return copy_block({tile.data(), 1, rows}, rows, columns, to, to_row);
  }
  for_each_staged(columns, rows,
                  [&](int64_t j, int64_t i, int64_t wide, int64_t high, float* tile) {
                    widen_rows(from.from(i, j).transposed(), wide, high, tile, kStagedColumns);
                    copy_block({tile, 1, kStagedColumns}, high, wide, to + i * to_row + j, to_row);
                  });
}

void pair_rows(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_row) {
  if (from.column == 1) return interleave_rows(from, rows, columns, to, to_row);
  // The pairs lie together already.
  if (rows % 2 == 0 && from.column % 2 == 0)
    return copy_block({from.as_floats().data, 1, from.column / 2}, rows / 2, columns, to, to_row);
  for_each_staged(columns, (rows + 1) / 2,
                  [&](int64_t j, int64_t i, int64_t wide, int64_t high, float* tile) {
                    for (int64_t column = 0; column < wide; ++column) {
                      float* const line = tile + column * kStagedColumns;
                      line[high - 1] = 0;
                      std::memcpy(line, from.from(2 * i, j + column).data,
                                  2 * std::min(2 * high, rows - 2 * i));
                    }
                    copy_block({tile, 1, kStagedColumns}, high, wide, to + i * to_row + j, to_row);
                  });
}

void store_block(Strided sums, int64_t rows, int64_t columns, const float* bias, const Array& to,
                 int64_t start, int64_t to_row) {
  if (to.dtype == DType::kF32 && bias == nullptr) {
    if (sums.data != floats(to) + start)
      copy_block(sums, rows, columns, floats(to) + start, to_row);
    return;
  }
  if (sums.column == 1) return store_rows(sums, rows, columns, bias, to, start, to_row);
  for_each_staged(
      rows, columns, [&](int64_t i, int64_t j, int64_t high, int64_t wide, float* tile) {
        copy_block(sums.from(i, j), high, wide, tile, kStagedColumns);
        store_rows({tile, kStagedColumns, 1}, high, wide, bias == nullptr ? nullptr : bias + j, to,
                   start + i * to_row + j, to_row);
      });
}

}  // namespace torch_pjrt::cpu
