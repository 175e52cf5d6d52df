#include "cpu/column_sums.h"

#include "cpu/kernels.h"
#include "cpu/loops.h"

namespace torch_pjrt::cpu {
namespace {

// ([row, column]) -> each column's sum, as for the gradient of a bias.
void sum_columns(const KernelCall& call) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  const auto element = [x = floats(call.operand(0))](int64_t i, int64_t) { return x[i]; };
  std::ranges::copy(sum_down_columns(call, dims[0], dims[1], element, kElementCost / 4),
                    floats(call.result(0)));
}

}  // namespace

const Kernel kColumnSums{"torch_pjrt.column_sums", {f32(2)}, {f32(1)}, sum_columns};

}  // namespace torch_pjrt::cpu
