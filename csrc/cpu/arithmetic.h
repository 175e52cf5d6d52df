// Exactly rounded elementwise ops on float32 or bfloat16. Setting up ATen's loop takes as long as
// the work on thousands of numbers, or on a hundred thousand when its code has left the caches.
#pragma once

#include <span>

#include "cpu/packing.h"

namespace torch_pjrt::cpu {

// So many elements can be converted or broadcast in the first-level cache.
constexpr int64_t kTileElements = 4096;

enum class Arithmetic : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kConvert,
  kNegate,
  kSquare,
  kInverseRoot
};

// The operands are [rows, columns], with a column stride of one or zero, and have one row unless
// they fit a tile. The result is dense, and may be in the place of one of them.
void apply_arithmetic(Arithmetic op, std::span<const Matrix> operands, int64_t rows,
                      int64_t columns, const Array& result, const ThreadPool& threads);

}  // namespace torch_pjrt::cpu
