// Batches of float32 matrix products.
#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "ops/kernel_names.h"

namespace torch_pjrt::kernels {
namespace {

Strided matrix_at(const pjrt::HostArray& batch, int64_t index, bool transposed) {
  const Strided matrix{
      static_cast<const float*>(batch.data) + index * batch.dims[1] * batch.dims[2], batch.dims[2],
      1};
  return transposed ? matrix.transposed() : matrix;
}

// (left, right) -> product, each [batch, row, column]. The configuration says which are transposed.
void product(const pjrt::HostCall& call) {
  const pjrt::HostArray result = call.result(0);
  const int64_t width = result.dims[2];
  const int64_t depth = call.operand(0).dims[call.config()[0] != 0 ? 1 : 2];
  for_each_region(
      call, result.dims[0], result.dims[1], width, depth,
      [&](int64_t index, Range rows, Range columns) {
        const Strided left = matrix_at(call.operand(0), index, call.config()[0] != 0);
        const Strided right = matrix_at(call.operand(1), index, call.config()[1] != 0);
        float* const out = static_cast<float*>(result.data) + index * result.dims[1] * width;
        multiply({[&](Range i, Range k, float* buffer) { return block_of(left, i, k, buffer); },
                  [&](Range k, Range j, float* panel) {
                    copy_block(right.from(k.start, j.start), k.size, j.size, panel, kPanel);
                  },
                  [&](Range i, Range j, const float* panel) {
                    copy_block({panel, kPanel, 1}, i.size, j.size, out + i.start * width + j.start,
                               width);
                  }},
                 rows, columns, depth);
      });
}

}  // namespace

void register_product(const pjrt::Client& client) {
  pjrt::register_host_function<product>(client, ops::kProductKernel);
}

}  // namespace torch_pjrt::kernels
