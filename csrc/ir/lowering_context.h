#pragma once

#include <exception>
#include <stdexcept>
#include <vector>

#include "hlo/builder.h"

namespace torch_pjrt::ir {

struct IndexError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What the primitives of one StableHLO function share while they write it.
struct LoweringContext {
  explicit LoweringContext(hlo::Target target = {}) : builder(std::move(target)) {}

  // Has `error` raised at the next read if any of `failed` is true. Bad data must not fail the
  // program itself, which would lose its donated inputs, so the primitive also makes it harmless.
  void raise_later(hlo::Op failed, std::exception_ptr error);

  hlo::Builder builder;
  // Whether each node is marked with its name and site.
  bool source_lines = false;
  // A small array that is threaded through the calls that must keep their order. Absent at first.
  hlo::Op order;
  // The last result that was written, which a fence waits for.
  hlo::Op latest;
  // Zero, or one more than the position in `errors` of the first check that failed.
  hlo::Op error_word;
  std::vector<std::exception_ptr> errors;
};

}  // namespace torch_pjrt::ir
