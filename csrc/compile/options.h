#pragma once

#include <limits>

#include "hlo/target.h"
#include "pjrt/options.h"

namespace torch_pjrt::compile {

struct CompileOptions {
  // XLA's debug options.
  pjrt::Options overrides;
  hlo::Target target;
  // Whether the text says which line recorded each op.
  bool source_lines = false;
  // About the most ops that are compiled together.
  size_t longest_stage = std::numeric_limits<size_t>::max();
};

}  // namespace torch_pjrt::compile
