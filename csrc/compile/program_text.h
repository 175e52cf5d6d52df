#pragma once

#include "compile/options.h"
#include "ir/computation.h"

namespace torch_pjrt::compile {

// A computation as one StableHLO function. It takes the inputs, then the parameters, and gives the
// outputs, then an error word if `errors` has any.
struct ProgramText {
  std::string stablehlo;
  // What each value of the error word stands for.
  std::vector<std::exception_ptr> errors;
  // The most memory that one of its tuned kernels takes for itself.
  int64_t kernel_bytes = 0;
};

ProgramText write_program(const ir::Computation& computation, const CompileOptions& options);

}  // namespace torch_pjrt::compile
