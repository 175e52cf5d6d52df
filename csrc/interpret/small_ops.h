// For a few elements, calling ATen takes ten times as long as the work. So the commonest ops have
// plain loops here. Each is exact or rounds once, and so gives ATen's bits.
#pragma once

#include "interpret/bound_op.h"
#include "ir/primitive.h"

namespace torch_pjrt::interpret {

// The evaluation of the call: by a loop if one serves, else by ATen. `common` is the dtype that its
// operands are promoted to.
ir::Primitive::Evaluate evaluation_of(BoundOp bound, DType common);

}  // namespace torch_pjrt::interpret
