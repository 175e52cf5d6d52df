#pragma once

#include "compile/options.h"
#include "ir/computation.h"

namespace torch_pjrt::compile {

// A computation as one StableHLO function. It takes the inputs, then the parameters, and gives the
// outputs, then an error word if `errors` has any.
//
// An upload is dear on an accelerator, so there all the parameters of a program are one array, as
// `packed` makes it. A stage that has any takes that, and then an int64 array of their numbers.
struct ProgramText {
  std::string stablehlo;
  // What each value of the error word stands for.
  std::vector<std::exception_ptr> errors;
  // The most memory that one of its tuned kernels takes for itself.
  int64_t kernel_bytes = 0;
  bool is_partitioned = false;
};

// `packed_count` is how many parameters the whole program has, if they are packed.
ProgramText write_program(const ir::Computation& computation, const CompileOptions& options,
                          size_t packed_count = 0);

// The function's next parameters, as the scalars of `computation`.
hlo::Ops add_parameters(hlo::Builder& builder, const ir::Computation& computation,
                        size_t packed_count);

// Two words for each: its bits, and those of a float as float32, for a stage that has no float64.
Dims packed(std::span<const ir::Scalar> parameters);

}  // namespace torch_pjrt::compile
