// Exactly rounded elementwise ops on a few thousand float32 or bfloat16 numbers, for which setting
// up ATen's loop takes longer than the work.
#pragma once

#include <span>

#include "cpu/packing.h"

namespace torch_pjrt::cpu {

constexpr int64_t kMostArithmeticElements = 4096;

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

// The operands are [rows, columns], with a column stride of one or zero. The result is dense, and
// may be in the place of one of them.
void apply_arithmetic(Arithmetic op, std::span<const Matrix> operands, int64_t rows,
                      int64_t columns, const Array& result);

}  // namespace torch_pjrt::cpu
