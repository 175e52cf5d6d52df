// XLA's compile time grows faster than a program, so a long cut runs as a sequence of stages, each
// an executable of its own. They pass buffers to each other through numbered slots: first the
// cut's inputs, then its outputs, then the arrays in between.
#pragma once

#include "graph/compiler.h"
#include "graph/cut.h"
#include "graph/scalar_plan.h"

namespace torch_pjrt::graph {

struct ProgramText {
  std::string stablehlo;
  // What its error word stands for.
  std::vector<std::exception_ptr> errors;
  // The most memory that one of its tuned kernels takes for itself.
  int64_t kernel_bytes = 0;
};
// The whole cut as one function.
ProgramText write_program(const Cut& cut, const ScalarPlan& plan, const CompileOptions& options);

struct Stage {
  ProgramText text;
  // Its arguments are these slots, then these of the plan's run-time inputs.
  std::vector<size_t> reads;
  std::vector<size_t> scalars;
  std::vector<size_t> writes;
  // The slots whose buffers it takes over, and those that no later stage needs.
  std::vector<size_t> donated;
  std::vector<size_t> finished;
  // A node that runs alone, in place of any text, and its scalars as the listing has them.
  TemplatePtr alone;
  std::vector<Scalar> alone_scalars;
};

struct Stages {
  std::vector<Stage> stages;
  std::vector<int64_t> slot_bytes;
};
Stages divide_into_stages(const Cut& cut, const ScalarPlan& plan, const CompileOptions& options);

}  // namespace torch_pjrt::graph
