// The innermost loops of every product: a block of rows times one packed panel.
#pragma once

#include <array>

#include "cpu/packing.h"

namespace torch_pjrt::cpu {

// With the sums of six rows, a panel fills the registers: 4 vectors a row for AVX-512, else 2.
constexpr int64_t kTileRows = 6;
constexpr int64_t kLineBytes = 64;
// A tile fetches a line ahead for every so many terms.
constexpr int64_t kTermsPerFetch = 2;

// The cache lines of a block that will be wanted soon. Multiplying fetches them, one now and then,
// at no cost in time.
class Lines {
 public:
  Lines() = default;
  Lines(Matrix block, int64_t rows, int64_t columns);

  int64_t size() const { return size_; }
  const void* take() {
    --size_;
    const std::byte* const line = run_ + offset_;
    offset_ += kLineBytes;
    if (offset_ >= run_bytes_) {
      offset_ = 0;
      run_ += stride_;
    }
    return line;
  }

 private:
  // A run is a row or a column, whichever is contiguous.
  const std::byte* run_ = nullptr;
  int64_t offset_ = 0;
  int64_t run_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t size_ = 0;
};

struct Prefetches {
  // The more urgent comes first.
  std::array<Lines, 2> blocks;
  // Whether a tile fetches the place of its own sums.
  bool includes_sums = false;
};

alignas(kLineBytes) inline constexpr std::array<float, kPanel> kNoBias{};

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
  Prefetches* prefetches = nullptr;
  // Each element of the operands is a pair of bfloat16. It needs has_bfloat16_pairs().
  bool in_pairs = false;
  // What the first sums of every row are added to.
  const float* bias = kNoBias.data();
};
void multiply_block(const Block& block);

}  // namespace torch_pjrt::cpu
