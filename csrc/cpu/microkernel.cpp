#include "cpu/microkernel.h"

#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

constexpr int64_t kLine = kLineBytes / sizeof(float);
// A panel is larger than the first-level cache, so it is fetched this far ahead.
constexpr int64_t kTermsAhead = 8;

// So many terms before its end, a tile fetches the place of its sums into the first-level cache.
constexpr int64_t kLastTerms = 8;

template <int kWidth, bool kFetches = true>
struct FloatTerms {
  static constexpr bool kFetchesTerms = kFetches;
  static constexpr int64_t kLanes = kWidth;
  using Vector = VectorOf<kWidth>::Type;
  static void add(Vector& sum, const float* left, const float* right) {
    sum += *left * *reinterpret_cast<const Vector*>(right);
  }
};

// Rows past the last repeat it, and are not stored.
template <typename Terms, int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_tile(const Block& block, int64_t row, int64_t column) {
  using Vector = Terms::Vector;
  constexpr int64_t kLanes = Terms::kLanes;
  float* const out = block.sums + row * block.sums_row + column;
  const float* lefts[kRows];
  Vector sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    lefts[i] = block.left.data + std::min(row + i, block.rows - 1) * block.left.row;
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Vector{};
  }
  const float* right = block.right + column;
  const int64_t step = block.left.column;
  int64_t at = 0;
  const auto add_term = [&](const float* term) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) Terms::add(sums[i][j], lefts[i] + at, term + j * kLanes);
    }
    if constexpr (Terms::kFetchesTerms) {
      for (int64_t j = 0; j < kVectors * kLanes; j += kLine)
        __builtin_prefetch(term + kTermsAhead * kPanel + j);
      __builtin_prefetch(lefts[kRows - 1] + at + kTermsAhead * step);
    }
    at += step;
    asm("" : "+r"(at));  // Else two terms would need more pointers than there are registers.
  };
  const int64_t rows = std::min<int64_t>(kRows, block.rows - row);
  const auto add_terms_before = [&](int64_t term) __attribute__((always_inline)) {
    for (const float* end = block.right + column + term * kPanel; right < end; right += kPanel)
      add_term(right);
  };
  if (block.prefetches != nullptr) {
    int64_t fetches = block.depth / kTermsPerFetch;
    const auto add_terms_fetching = [&](Lines lines) __attribute__((always_inline)) {
      const int64_t count = std::min(fetches, lines.size());
      fetches -= count;
      for (int64_t i = 0; i < count; ++i) {
        __builtin_prefetch(lines.take(), 0, 2);
        for (int64_t term = 0; term < kTermsPerFetch; ++term, right += kPanel) add_term(right);
      }
      return lines;
    };
    if (block.prefetches->includes_sums)
      add_terms_fetching(Lines({out, DType::kF32, block.sums_row, 1}, rows, kVectors * kLanes));
    for (Lines& lines : block.prefetches->blocks) {
      if (lines.size() != 0 && fetches != 0) lines = add_terms_fetching(lines);
    }
    // That pays for a wide tile that has had time to spare.
    if (kLanes == 16 && block.prefetches->includes_sums &&
        fetches * kTermsPerFetch >= 4 * kLastTerms) {
      add_terms_before(block.depth - kLastTerms);
      const float* place = out;
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i, place += block.sums_row) {
        asm("" : "+r"(place));
        for (int64_t j = 0; j < kVectors * kLanes; j += kLine) __builtin_prefetch(place + j, 1);
      }
    }
  }
  add_terms_before(block.depth);
  const float* added = block.is_first ? block.bias + column : out;
  const int64_t added_row = block.is_first ? 0 : block.sums_row;
  float* to = out;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i, to += block.sums_row, added += added_row) {
    if (i == rows) break;
    asm("" : "+r"(to), "+r"(added));  // Else all the addresses are worked out ahead, and spilled.
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      *reinterpret_cast<Vector*>(to + j * kLanes) =
          sums[i][j] + *reinterpret_cast<const Vector*>(added + j * kLanes);
    }
  }
}

template <typename Terms, int kRows>
[[gnu::always_inline]] inline void multiply_tile_row(const Block& block, int64_t row) {
  if constexpr (Terms::kLanes == 8) {
    for (int64_t column = 0; column < block.columns; column += 16)
      multiply_tile<Terms, kRows, 2>(block, row, column);
  } else if (block.columns > 48) {
    multiply_tile<Terms, kRows, 4>(block, row, 0);
  } else if (block.columns > 32) {
    multiply_tile<Terms, kRows, 3>(block, row, 0);
  } else if (block.columns > 16) {
    multiply_tile<Terms, kRows, 2>(block, row, 0);
  } else {
    multiply_tile<Terms, kRows, 1>(block, row, 0);
  }
}

// Tiles of four rows make up what six do not divide.
template <typename Terms>
[[gnu::always_inline]] inline void multiply_tiles(const Block& block) {
  for (int64_t row = 0; row < block.rows;) {
    const int64_t left = block.rows - row;
    const bool is_short = left <= 4 || left == 7 || left == 8;
    is_short ? multiply_tile_row<Terms, 4>(block, row)
             : multiply_tile_row<Terms, kTileRows>(block, row);
    row += is_short ? 4 : kTileRows;
  }
}

#ifdef __x86_64__
struct PairTerms {
  static constexpr bool kFetchesTerms = true;
  static constexpr int64_t kLanes = 16;
  using Vector = Sixteen;
  [[gnu::target(TORCH_PJRT_AVX512)]] static void add(Vector& sum, const float* left,
                                                     const float* right) {
    const Vector first = {*left};
    const Vector all =
        __builtin_shufflevector(first, first, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
    Vector total = sum;  // Else the sums would have to stay in memory.
    asm("vdpbf16ps %2, %1, %0"
        : "+v"(total)
        : "v"(all), "v"(*reinterpret_cast<const Vector*>(right)));
    sum = total;
  }
};

[[gnu::target(TORCH_PJRT_AVX512), gnu::flatten]] void multiply_pairs(const Block& block) {
  multiply_tiles<PairTerms>(block);
}
#endif

}  // namespace

Lines::Lines(Matrix block, int64_t rows, int64_t columns) {
  if (block.column != 1) {
    block = block.transposed();
    std::swap(rows, columns);
  }
  run_ = static_cast<const std::byte*>(block.data);
  run_bytes_ = columns * block.element_size();
  stride_ = block.row * block.element_size();
  size_ = rows * parts_in(run_bytes_, kLineBytes);
}

void multiply_block(const Block& block) {
#ifdef __x86_64__
  if (block.in_pairs) return multiply_pairs(block);
  // Zen 4 takes two cycles for each vector, and its own prefetcher keeps up with that.
  if (has_avx512() && __builtin_cpu_is("amdfam19h"))
    return with_avx512([&]<int kLanes> { multiply_tiles<FloatTerms<kLanes, false>>(block); });
#endif
  with_widest_vectors([&]<int kLanes> { multiply_tiles<FloatTerms<kLanes>>(block); });
}

}  // namespace torch_pjrt::cpu
