#pragma once

#include "pjrt/client.h"

namespace torch_pjrt::cpu {

// Lets programs call the tuned kernels, through XLA's FFI and on XLA's threads.
void register_kernels(const pjrt::Client& client);

}  // namespace torch_pjrt::cpu
