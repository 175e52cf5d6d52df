#pragma once

#include <c10/util/Exception.h>

#include "graph/template.h"
#include "pjrt/memory.h"

namespace torch_pjrt::device {

// Throws the lower layers' errors again, as those that PyTorch turns into the right Python class.
template <typename Work>
void with_torch_errors(const Work& work) {
  try {
    work();
  } catch (const graph::IndexError& error) {
    TORCH_CHECK_INDEX(false, error.what());
  } catch (const pjrt::OutOfMemory& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, error.what());
  }
}

}  // namespace torch_pjrt::device
