// Rewrites a computation op by op, in the order in which it is best divided into stages.
#pragma once

#include "ir/computation.h"

namespace torch_pjrt::compile {

// Whether it looks elementwise. That is judged by sizes, so it must decide nothing but speed.
bool is_elementwise(const ir::Primitive& primitive);

// Replaces calls of `shortest` ops or more, and any with an effect, by their bodies. It also
// lets reads pass through mere copies, and brings together the
// elementwise ops on one tensor, which an optimizer spreads over several passes. The inputs,
// outputs and parameters stay as they are.
ir::Computation inline_calls(const ir::Computation& computation, int64_t shortest);

}  // namespace torch_pjrt::compile
