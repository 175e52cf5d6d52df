// A miniature is a call with every size replaced by a small one. Sizes that are equal stay equal,
// and they keep their order and, unless it has a list of tensors, their divisors. So a kernel finds
// the same faults with it. Its tensors lie in memory in the same way, so its results do too.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "ir/geometry.h"

namespace torch_pjrt::dispatch {

class Miniature {
 public:
  Miniature(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values);

  // The call's arguments, with small numbers in the place of those that are sizes.
  const torch::jit::Stack& values() const { return values_; }
  ir::Geometry shrunk(const ir::Geometry& view) const;
  // The reverse, for a result. A size that stands for none is left as it is.
  ir::Geometry restored(const ir::Geometry& small) const;

 private:
  int64_t shrunk(int64_t size) const;
  void shrink_numbers(const c10::FunctionSchema& schema);

  std::map<int64_t, int64_t> small_sizes_;
  std::vector<ir::Geometry> originals_;
  torch::jit::Stack values_;
};

// The numbers in an argument, if they are sizes or are compared with sizes.
Dims sizes_in(const c10::Argument& argument, const c10::IValue& value);

// The same order of axes in memory, and the same gaps, overlaps and repeats, for other sizes.
ir::Geometry resized(const ir::Geometry& view, const Dims& sizes);

}  // namespace torch_pjrt::dispatch
