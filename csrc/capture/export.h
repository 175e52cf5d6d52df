// Programs that leave this process as plain StableHLO, and those that come back.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "pjrt/client.h"

namespace torch_pjrt::capture {

using Tensors = std::vector<at::Tensor>;

struct Exported {
  // Takes the function's arguments, then the constants, then an int64 for each random draw. Gives
  // its results, then the new values of the arguments that it writes.
  std::string stablehlo;
  // On the CPU.
  Tensors constants;
  int64_t random_draws = 0;
  std::vector<size_t> written_arguments;
};

// Calls `function` once, on xla tensors that have the examples' shapes and dtypes but no data.
Exported export_function(const Tensors& examples,
                         const std::function<Tensors(const Tensors&)>& function);

// Compiled for the current device. It runs by itself, from CPU tensors to CPU tensors.
class ImportedProgram {
 public:
  explicit ImportedProgram(const std::string& stablehlo);

  Tensors run(const Tensors& arguments) const;

 private:
  const pjrt::Client& client_;
  pjrt::Executable executable_;
};

}  // namespace torch_pjrt::capture
