#pragma once

#include <bit>
#include <optional>

#include "base/type.h"

namespace torch_pjrt::ir {

// A number that a node has beside its operands, such as a learning rate or a storage offset. It is
// no part of the primitive, so it may differ between calls that share one.
struct Scalar {
  // The family of process groups' ids. Those of foreach ops are higher.
  static constexpr uint32_t kGroupFamily = 1;

  template <typename Number>
  Number as() const {
    return dtype == DType::kF64 ? static_cast<Number>(std::bit_cast<double>(bits))
                                : static_cast<Number>(bits);
  }

  // The value when it was recorded: the bits of an int64 or of a double.
  int64_t bits = 0;
  DType dtype = DType::kI64;
  // Whether it is expected to change from step to step, and so is never compiled in.
  bool varies = false;
  // Scalars of one nonzero family share a parameter for as long as they have been equal.
  uint32_t family = 0;
  // If set, the value is that of this parameter of the enclosing computation.
  std::optional<uint32_t> parameter;
};

}  // namespace torch_pjrt::ir
