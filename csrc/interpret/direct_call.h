// After a large op the caches hold no code, and making a node's tensors takes ten times as long as
// it otherwise does. So when one kernel has done all the work, on the node's own arrays, its call
// is kept, and later evaluations repeat it.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "cpu/kernel.h"
#include "ir/evaluation.h"

namespace torch_pjrt::interpret {

class DirectCall {
 public:
  // Keeps the first call whose arrays each start at one of the evaluation's, and fill every result.
  void remember(const cpu::Kernel& kernel, const cpu::KernelCall& call,
                const ir::Evaluation& evaluation);
  // Returns false, having done nothing, unless a call has been kept for these scalars.
  bool repeat(ir::Evaluation& evaluation, bool is_pointwise) const;

 private:
  struct Argument {
    cpu::Array at(std::byte* data) const { return {data, dtype, dims, strides}; }

    // Among the evaluation's operands, or its results.
    size_t position;
    DType dtype;
    Dims dims;
    Dims strides;
  };

  std::atomic<const cpu::Kernel*> kernel_ = nullptr;
  std::vector<Argument> operands_;
  std::vector<Argument> results_;
  Dims config_;
  std::vector<ir::Scalar> scalars_;
  std::once_flag once_;
};

}  // namespace torch_pjrt::interpret
