// The float32 GEMM under the matmul and convolution kernels. XLA's own, Eigen's, spends
// a third of its time repacking transposed operands, and the libraries that PyTorch carries can be
// reached only with whole tensors in their own layouts. Here the caller makes each block as it is
// needed, so a convolution's patches are never whole in memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "cpu/loops.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {

// The right operand and the result pass through panels of this many columns.
constexpr int64_t kPanel = 64;
// With the sums of six rows, these fill the registers: 4 vectors a row for AVX-512, else 2.
constexpr int64_t kTileRows = 6;
// The left operand is asked for in blocks of at most this size.
constexpr int64_t kBlockRows = 48;
constexpr int64_t kBlockDepth = 512;
// A row of the buffer for such a block. A power of two would crowd the cache's sets.
constexpr int64_t kBufferRow = kBlockDepth + 16;

struct Strided {
  const float* data;
  int64_t row;
  int64_t column;

  Strided from(int64_t first_row, int64_t first_column) const {
    return {data + first_row * row + first_column * column, row, column};
  }
  Strided transposed() const { return {data, column, row}; }
};

// Memory that will be wanted soon. Multiplying fetches it, a line now and then, at no cost in time.
class PrefetchList {
 public:
  // One of the block's strides must be one.
  void add(Strided block, int64_t rows, int64_t columns);
  void clear() {
    lines_.clear();
    taken_ = 0;
  }
  std::span<const float* const> take(size_t most) {
    const size_t count = std::min(most, lines_.size() - taken_);
    return std::span(lines_).subspan(std::exchange(taken_, taken_ + count), count);
  }

 private:
  std::vector<const float*> lines_;
  size_t taken_ = 0;
};

// Sets some sums to a product, or adds to them. It spoils the rest of their panel's columns.
struct Block {
  Strided left;
  const float* right;
  float* sums;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool is_first;
  int64_t sums_row = kPanel;
  PrefetchList* prefetches = nullptr;
};
void multiply_block(const Block& block);

struct Matmul {
  // Where a block of the left operand is, which may be in `buffer`.
  std::function<Strided(Range rows, Range depth, float* buffer)> left;
  std::function<void(Range depth, Range columns, float* panel)> pack_right;
  std::function<void(Range rows, Range columns, const float* panel)> store;
};

// Computes that part of the result, on this thread.
void multiply(const Matmul& product, Range rows, Range columns, int64_t depth);

// One of `from`'s strides must be one.
void copy_block(Strided from, int64_t rows, int64_t columns, float* to, int64_t to_row);
// Serves as Product::left for a plain matrix.
Strided block_of(Strided matrix, Range rows, Range depth, float* buffer);

// Shares a batch of results of `rows` by `columns` out between the threads, in regions that are at
// most `widest` panels wide.
void for_each_region(const KernelCall& call, int64_t batch, int64_t rows, int64_t columns,
                     int64_t depth, int64_t widest,
                     const std::function<void(int64_t, Range rows, Range columns)>& work);

}  // namespace torch_pjrt::cpu
