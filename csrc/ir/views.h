// Strided reads and writes as StableHLO. `whole` holds a storage's bytes in any shape and dtype.
// `offset` is an int64 scalar that counts elements of the view's dtype.
#pragma once

#include "hlo/builder.h"
#include "ir/geometry.h"

namespace torch_pjrt::ir {

// The same bytes as another dtype, less any that do not fill an element. Its shape is arbitrary.
hlo::Op reinterpret(hlo::Op whole, DType dtype);

hlo::Op read_view(hlo::Op whole, const Geometry& view, hlo::Op offset);

// A bool array cannot keep the bits of another dtype, so it becomes bytes when given them.
DType dtype_after_write(DType whole, DType view);
hlo::Op write_view(hlo::Op whole, const Geometry& view, hlo::Op offset, hlo::Op update);

}  // namespace torch_pjrt::ir
