// The innermost loops of every product: a block of rows times one packed panel.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "cpu/packing.h"

namespace torch_pjrt::cpu {

// With the sums of six rows, a panel fills the registers: 4 vectors a row for AVX-512, else 2.
constexpr int64_t kTileRows = 6;

// Memory that will be wanted soon. Multiplying fetches it, a line now and then, at no cost in time.
class PrefetchList {
 public:
  void add(Matrix block, int64_t rows, int64_t columns);
  void clear() {
    lines_.clear();
    taken_ = 0;
  }
  std::span<const void* const> take(size_t most) {
    const size_t count = std::min(most, lines_.size() - taken_);
    return std::span(lines_).subspan(std::exchange(taken_, taken_ + count), count);
  }

 private:
  std::vector<const void*> lines_;
  size_t taken_ = 0;
};

// Sets some sums to a product, or adds to them. It spoils further columns, up to a multiple of 16.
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
  // Each element of the operands is a pair of bfloat16. It needs has_bfloat16_pairs().
  bool in_pairs = false;
};
void multiply_block(const Block& block);

}  // namespace torch_pjrt::cpu
