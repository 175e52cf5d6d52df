// Float32 convolutions in groups are ATen's, which is oneDNN's, with the batch shared out between
// threads.
#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "cpu/aten.h"
#include "cpu/kernels.h"

namespace torch_pjrt::cpu {
namespace {

// Two operands and a result. The configuration is the groups, strides, padding and dilation.
struct GroupedConvolution {
  explicit GroupedConvolution(const KernelCall& call)
      : first(tensor_of(call.operand(0))),
        second(tensor_of(call.operand(1))),
        result(tensor_of(call.result(0))),
        parts(std::min(call.threads.size(), first.size(0))),
        config(call.config.data(), call.config.size()) {}

  c10::IntArrayRef setting(size_t index) const {
    const size_t spatial = first.dim() - 2;
    return config.slice(1 + index * spatial, spatial);
  }

  at::Tensor part_of(const at::Tensor& batch, int64_t part) const {
    return cpu::part_of(batch, 0, part, parts);
  }

  at::Tensor forward(const at::Tensor& input, const at::Tensor& weight) const {
    return at::convolution(input, weight, std::nullopt, setting(0), setting(1), setting(2), false,
                           {0}, config[0]);
  }

  auto backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight,
                std::array<bool, 3> wanted) const {
    return at::convolution_backward(grad, input, weight, std::nullopt, setting(0), setting(1),
                                    setting(2), false, {0}, config[0], wanted);
  }

  at::Tensor first;
  at::Tensor second;
  at::Tensor result;
  int64_t parts;
  c10::IntArrayRef config;
};

// (input, weight) -> output
void grouped_forward(const KernelCall& call) {
  const GroupedConvolution c(call);
  for_each_part(call, c.parts, [&](int64_t i) {
    c.part_of(c.result, i).copy_(c.forward(c.part_of(c.first, i), c.second));
  });
}

// (grad, weight) -> the input's gradient, whose buffer stands in for the input's shape.
void grouped_input_gradient(const KernelCall& call) {
  const GroupedConvolution c(call);
  for_each_part(call, c.parts, [&](int64_t i) {
    const at::Tensor out = c.part_of(c.result, i);
    out.copy_(std::get<0>(c.backward(c.part_of(c.first, i), out, c.second, {true, false, false})));
  });
}

// (input, grad) -> the weight's gradient, likewise.
void grouped_weight_gradient(const KernelCall& call) {
  const GroupedConvolution c(call);
  std::vector<at::Tensor> sums(c.parts);
  for_each_part(call, c.parts, [&](int64_t i) {
    sums[i] = std::get<1>(
        c.backward(c.part_of(c.second, i), c.part_of(c.first, i), c.result, {false, true, false}));
  });
  for_each_part(call, c.parts, [&](int64_t i) {
    at::Tensor out = c.part_of(c.result, i);
    if (c.parts == 1) out.copy_(sums[0]);
    for (int64_t other = 1; other < c.parts; ++other) {
      at::add_out(out, other == 1 ? c.part_of(sums[0], i) : out, c.part_of(sums[other], i));
    }
  });
}

}  // namespace

const Kernel kGroupedConvolution{
    "torch_pjrt.grouped_convolution", {f32(), f32()}, {f32()}, grouped_forward};
const Kernel kGroupedConvolutionInputGradient{"torch_pjrt.grouped_convolution_input_gradient",
                                              {f32(), f32()},
                                              {f32()},
                                              grouped_input_gradient};
const Kernel kGroupedConvolutionWeightGradient{"torch_pjrt.grouped_convolution_weight_gradient",
                                               {f32(), f32()},
                                               {f32()},
                                               grouped_weight_gradient};

}  // namespace torch_pjrt::cpu
