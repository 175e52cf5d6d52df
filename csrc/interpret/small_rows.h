// Ops along the rows of small float32 arrays, as a policy or a controller has them, for which
// calling ATen takes longer than the work.
#pragma once

#include <string_view>

#include "interpret/bound_op.h"
#include "ir/primitive.h"

namespace torch_pjrt::interpret {

// Null if there is no loop for the op. `name` has no namespace.
ir::Primitive::Evaluate row_evaluation(const BoundOp& bound, std::string_view name);

}  // namespace torch_pjrt::interpret
