// Adam's update by the kernel that its lowering calls. Both executors then give the same bits, so
// ranks can update their replicas without compiling.
#pragma once

#include "interpret/bound_op.h"

namespace torch_pjrt::interpret {

// For a target that has the tuned kernels. Says whether `bound` is such an update, and now is
// evaluated in no other way.
bool bind_adam_kernel(BoundOp& bound);

}  // namespace torch_pjrt::interpret
