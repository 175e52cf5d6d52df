// XLA's CPU backend makes a nest of loops over the shape of each elementwise result, vectorizes
// only the innermost, and repeats the work for each shape in which the result is read. So for it,
// reshapes and transposes are put off until after elementwise ops, and short rows are joined.
#pragma once

#include "hlo/builder.h"

namespace torch_pjrt::hlo {

// The operands all have the result's shape.
Op emit_elementwise(std::string_view name, const Ops& operands, DType dtype,
                    std::string_view attributes = "");

}  // namespace torch_pjrt::hlo
