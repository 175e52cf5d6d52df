// XLA's compile time grows faster than a program, so a long computation runs as a sequence of
// stages, each an executable of its own. They pass buffers to each other through numbered slots:
// first the computation's inputs, then its outputs, then the arrays in between.
#pragma once

#include "compile/options.h"
#include "ir/computation.h"

namespace torch_pjrt::compile {

struct Stage {
  // Whether it is one node that runs outside any executable.
  bool is_standalone() const;

  ir::Computation computation;
  // The slots of its inputs and outputs, and the whole's number for each of its parameters.
  std::vector<size_t> reads;
  std::vector<size_t> writes;
  std::vector<size_t> parameters;
  // The slots whose buffers it takes over, and those that no later stage needs.
  std::vector<size_t> donated;
  std::vector<size_t> finished;
};

struct Stages {
  std::vector<Stage> stages;
  std::vector<int64_t> slot_bytes;
};

Stages divide_into_stages(const ir::Computation& whole, const CompileOptions& options);

}  // namespace torch_pjrt::compile
