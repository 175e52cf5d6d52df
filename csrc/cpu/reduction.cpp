// ATen's float32 sum and maximum. XLA's own are scalar loops, five to eighty times slower.
#include <ATen/ATen.h>

#include <algorithm>

#include "cpu/aten.h"
#include "cpu/kernels.h"

namespace torch_pjrt::cpu {
namespace {

// Less is done before another thread has woken.
constexpr int64_t kElementsPerThread = int64_t{1} << 18;

// (array) -> its reduction, with the reduced axes kept. The configuration is those axes.
template <bool kMaximum>
void reduce(const KernelCall& call) {
  const at::Tensor input = tensor_of(call.operand(0));
  const at::Tensor result = tensor_of(call.result(0));
  const c10::IntArrayRef axes(call.config.data(), call.config.size());
  const std::span<const int64_t> dims = call.result(0).dims;
  const int64_t widest = std::ranges::max_element(dims) - dims.begin();
  const int64_t parts = std::clamp<int64_t>(input.numel() / kElementsPerThread, 1,
                                            std::min(call.threads.size(), result.size(widest)));
  for_each_part(call, parts, [&](int64_t part) {
    const at::Tensor in = part_of(input, widest, part, parts);
    at::Tensor out = part_of(result, widest, part, parts);
    kMaximum ? at::amax_out(out, in, axes, true) : at::sum_out(out, in, axes, true);
  });
}

}  // namespace

const Kernel kSum{"torch_pjrt.sum", {f32()}, {f32()}, reduce<false>};
const Kernel kMaximum{"torch_pjrt.maximum", {f32()}, {f32()}, reduce<true>};

}  // namespace torch_pjrt::cpu
