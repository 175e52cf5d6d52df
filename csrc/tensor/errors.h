#pragma once

#include <c10/util/Exception.h>

#include "ir/lowering_context.h"
#include "pjrt/memory.h"

namespace torch_pjrt::tensor {

// Throws the lower layers' errors again, as those that PyTorch turns into the right Python class.
template <typename Work>
void with_torch_errors(const Work& work) {
  try {
    work();
  } catch (const ir::IndexError& error) {
    TORCH_CHECK_INDEX(false, error.what());
  } catch (const pjrt::OutOfMemory& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, error.what());
  }
}

}  // namespace torch_pjrt::tensor
