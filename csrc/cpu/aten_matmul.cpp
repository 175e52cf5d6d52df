// Products for which the CPU has instructions that only oneDNN, through ATen, uses: int8, and
// bfloat16 with AMX. Its micro-kernels can be called directly too, but crash when threads share
// one.
#include <ATen/ATen.h>

#include "cpu/aten.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

// The arguments are matmul.cpp's. Threads share out the batch, or else the rows or the columns.
void aten_matmul(const KernelCall& call) {
  const auto factor = [&](size_t i) {
    return call.config[i] != 0 ? tensor_of(call.operand(i)).mT() : tensor_of(call.operand(i));
  };
  const at::Tensor result = tensor_of(call.result(0));
  const int64_t threads = threads_for(call, result.numel() * factor(0).size(2) / 4);
  const int64_t axis = result.size(0) >= threads ? 0 : (result.size(1) >= result.size(2) ? 1 : 2);
  const int64_t parts = std::min(threads, result.size(axis));
  for_each_part(call, parts, [&](int64_t part) {
    const auto share = [&](const at::Tensor& whole, bool is_shared) {
      return is_shared ? part_of(whole, axis, part, parts) : whole;
    };
    const at::Tensor left = share(factor(0), axis != 2);
    const at::Tensor right = share(factor(1), axis != 1);
    const at::Tensor out = share(result, true);
    if (left.scalar_type() == at::kChar) {
      out.copy_(at::_int_mm(left[0], right[0]));
    } else if (call.operands.size() > 2) {
      const at::Tensor bias = tensor_of(call.operand(2)).view({1, 1, -1});
      out.copy_(at::addmm(share(bias, axis == 2)[0][0], left[0], right[0]));
    } else {
      out.copy_(left.bmm(right));
    }
  });
}

}  // namespace

const Kernel kAtenMatmul{
    "torch_pjrt.aten_matmul", {any(3), any(3), {{}, 1, true}}, {any(3)}, aten_matmul};

}  // namespace torch_pjrt::cpu
