// Reshapes and transposes. One that would change nothing returns its operand, and two of a kind
// become one.
#pragma once

#include "hlo/builder.h"

namespace torch_pjrt::hlo {

Op reshape(Op x, const Dims& dims);
// What `x` is a reshape of, or else itself.
Op before_reshape(Op x);
Op flatten(Op x);
Op transpose(Op x, const Dims& permutation);

// For each axis of `x`, the sizes of those that were merged to make it, if the target is
// partitioned. Else, or if none were, its own size.
std::vector<Dims> unmerged_sizes(Op x);
Dims concatenated(const std::vector<Dims>& groups);
// The numbers that these axes' parts have among all the parts.
Dims parts_of(const std::vector<Dims>& groups, const Dims& axes);

}  // namespace torch_pjrt::hlo
