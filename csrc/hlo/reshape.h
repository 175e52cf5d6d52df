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

}  // namespace torch_pjrt::hlo
