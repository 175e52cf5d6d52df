// Loops and branches inside a program, over bodies that were captured once.
//
// A body's inputs are its arguments, then its closure: arrays that stay the same. Its parameters
// are random keys, which each run derives afresh from the primitive's last operand, an int64 seed.
// That operand is there only if some body has a key. Results are contiguous.
#pragma once

#include "ir/computation.h"

namespace torch_pjrt::ir {

struct Body {
  std::shared_ptr<const Computation> computation;
  size_t arguments;

  size_t closure_size() const { return computation->inputs.size() - arguments; }
};

// (carries, sequences, closure) -> (carries, stacked outputs). The body takes the carries and a row
// of each sequence.
PrimitivePtr scan_primitive(const Body& body, std::vector<Geometry> operands, size_t carries,
                            bool is_reversed);
// (carries, the condition's closure, the body's) -> carries
PrimitivePtr while_primitive(const Body& condition, const Body& body,
                             std::vector<Geometry> operands);
// (predicate, arguments, each branch's closure) -> a branch's results
PrimitivePtr branch_primitive(const Body& if_true, const Body& if_false,
                              std::vector<Geometry> operands);

// () -> whether the user has interrupted the program. A loop asks it.
constexpr const char* kInterruptFunction = "torch_pjrt.is_interrupted";

// One op that the user has spelled, with any functions that it refers to.
struct RawOp {
  std::string name;
  std::string attributes;
  std::string functions;
  bool has_side_effect;
};
PrimitivePtr raw_primitive(const RawOp& op, std::vector<Geometry> operands,
                           const std::vector<Type>& results);

}  // namespace torch_pjrt::ir
