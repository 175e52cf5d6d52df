// The GEMM under the matmul and convolution kernels. XLA's own, Eigen's, spends a third of its time
// repacking transposed operands, and the libraries that PyTorch carries can be reached only with
// whole tensors in their own layouts. Here the caller makes each block as it is needed, so neither
// a convolution's patches nor a widened weight is ever whole in memory.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "cpu/loops.h"
#include "cpu/microkernel.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {

// A block of the left operand is at most this deep.
constexpr int64_t kBlockDepth = 512;
// A row of the buffer for such a block. A power of two would crowd the cache's sets.
constexpr int64_t kBufferRow = kBlockDepth + 16;
constexpr int64_t kMostPanels = 4;

struct Gemm {
  // Where a block of the left operand is, which may be in `buffer`.
  std::function<Strided(Range rows, Range depth, float* buffer)> left;
  // Fills a panel for every 64 columns, one after another.
  std::function<void(Range depth, Range columns, float* panels)> pack_right;
  // Gets each block of one panel's finished sums.
  std::function<void(Range rows, Range columns, Strided sums)> store;
  // How many panels are packed at once. With more than one, they are half as deep.
  int64_t panels = 1;
  // Whether the blocks and panels hold pairs of bfloat16.
  bool in_pairs = false;
  // If set, the sums of whole panels build up in this float32 result.
  float* result = nullptr;
  int64_t result_row = 0;
  // If the operands are plain matrices, their next blocks are fetched ahead.
  std::optional<std::pair<Matrix, Matrix>> operands;
  // If set, it is part of every row's sums. It has whole panels.
  const float* bias = nullptr;
};

// Computes that part of the result, on this thread.
void multiply(const Gemm& product, Range rows, Range columns, int64_t depth);

bool is_read_in_place(Matrix left);
// These serve as Gemm::left and Gemm::pack_right for a plain matrix.
Strided block_of(Matrix matrix, Range rows, Range depth, float* buffer, bool in_pairs = false);
void pack_panels(Matrix matrix, Range depth, Range columns, float* panels, bool in_pairs = false);

// Shares a batch of results of `rows` by `columns` out between the threads, in regions that are at
// most `widest` panels wide.
void for_each_region(const KernelCall& call, int64_t batch, int64_t rows, int64_t columns,
                     int64_t depth, int64_t widest,
                     const std::function<void(int64_t, Range rows, Range columns)>& work);

}  // namespace torch_pjrt::cpu
