// For a few elements, calling ATen takes ten times as long as the work. So the commonest ops have
// plain loops here, and plain arithmetic at any size. Each is exact or rounds once, and so gives
// ATen's bits.
#pragma once

#include "interpret/bound_op.h"
#include "ir/primitive.h"

namespace torch_pjrt::interpret {

// Null if none serves. `common` is the dtype that the operands are promoted to.
ir::Primitive::Evaluate loop_for(const BoundOp& bound, DType common);

}  // namespace torch_pjrt::interpret
