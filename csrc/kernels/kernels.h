// Tuned CPU kernels that programs call through the FFI, where XLA's own code is slow. Each has a
// plain lowering too, which other plugins use.
#pragma once

#include "pjrt/client.h"

namespace torch_pjrt::kernels {

void register_kernels(const pjrt::Client& client);

}  // namespace torch_pjrt::kernels
