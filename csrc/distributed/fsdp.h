// What fully_shard needs of the device: its three packing ops, and a way to pace its collectives.
//
// XLA runs a call as soon as its operands exist, and a shard exists from the start. Left alone, it
// would gather every layer before computing the first, and keep every whole gradient until the end.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_pjrt::distributed {

// The collectives recorded after this, and their packing, wait until the tensors are computed.
void hold_collectives_for(at::TensorList tensors);

}  // namespace torch_pjrt::distributed
