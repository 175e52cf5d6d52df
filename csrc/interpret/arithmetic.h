#pragma once

#include <string_view>

#include "interpret/bound_op.h"
#include "ir/primitive.h"

namespace torch_pjrt::interpret {

// By the loops of cpu/arithmetic.h, or null if they do not serve. `name` has no namespace, and no
// sign of being in place. `common` is the dtype that the operands are promoted to.
ir::Primitive::Evaluate arithmetic_evaluation(const BoundOp& bound, std::string_view name,
                                              DType common, const ir::Geometry& result);

}  // namespace torch_pjrt::interpret
