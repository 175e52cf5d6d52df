#pragma once

#include <string>
#include <tuple>

#include "ir/computation.h"

namespace torch_pjrt::debug {

struct Difference {
  // A clause, such as "the shape of operand 0 of aten::mm went from [31, 8] to [32, 8]".
  std::string text;
  const Site* site = nullptr;
  // Greater for programs that are more alike.
  std::tuple<double, size_t, size_t> likeness;
};

// The first difference in the ops, else in their wiring, the inputs, the outputs, the donations
// or the numbers: each of those would disturb all that follow.
Difference first_difference(const ir::Computation& before, const ir::Computation& now);

}  // namespace torch_pjrt::debug
