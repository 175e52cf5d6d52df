// Guards against wrong values from XLA's CPU backend. Each gives its operand's value, and is
// nothing at all for another backend. They rest on optimization barriers, which runtime/setup.cpp
// makes that backend keep.
#pragma once

#include "hlo/builder.h"

namespace torch_pjrt::hlo {

// For a product. LLVM fuses it into a sum that reads it, but rounds it for any other reader, so
// that `y - max(y)` is not zero. Here the sum that it is fused into is one that adds nothing.
Op rounded_once(Op x);

// For a term of a sum. The importer of StableHLO drops a zero that it can see, so that `-0.0 + 0`
// keeps its sign.
Op unfolded(Op x);

// For the operand of an elementary function, whose code is undefined for a NaN that LLVM can see.
Op unknown_to_llvm(Op x);

// For what is written into an array. Fused with the write, it may be read from that same array
// after the write has changed it.
Op materialized(Op x);

}  // namespace torch_pjrt::hlo
