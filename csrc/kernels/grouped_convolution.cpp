// Float32 convolutions in groups are ATen's, which is oneDNN's, with the batch shared out between
// threads.
#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "kernels/aten.h"
#include "kernels/kernels.h"
#include "ops/kernel_names.h"

namespace torch_pjrt::kernels {
namespace {

// Two operands and a result. The configuration is the groups, strides, padding and dilation.
struct Convolution {
  explicit Convolution(const pjrt::HostCall& call)
      : first(float_tensor(call.operand(0))),
        second(float_tensor(call.operand(1))),
        result(float_tensor(call.result(0))),
        parts(std::min(call.thread_count(), first.size(0))),
        config(call.config().data(), call.config().size()) {}

  c10::IntArrayRef setting(size_t index) const {
    const size_t spatial = first.dim() - 2;
    return config.slice(1 + index * spatial, spatial);
  }

  at::Tensor part_of(const at::Tensor& batch, int64_t part) const {
    return kernels::part_of(batch, 0, part, parts);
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
void forward(const pjrt::HostCall& call) {
  const Convolution c(call);
  for_each_part(call, c.parts, [&](int64_t i) {
    c.part_of(c.result, i).copy_(c.forward(c.part_of(c.first, i), c.second));
  });
}

// (grad, weight) -> the input's gradient, whose buffer stands in for the input's shape.
void input_gradient(const pjrt::HostCall& call) {
  const Convolution c(call);
  for_each_part(call, c.parts, [&](int64_t i) {
    const at::Tensor out = c.part_of(c.result, i);
    out.copy_(std::get<0>(c.backward(c.part_of(c.first, i), out, c.second, {true, false, false})));
  });
}

// (input, grad) -> the weight's gradient, likewise.
void weight_gradient(const pjrt::HostCall& call) {
  const Convolution c(call);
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

void register_grouped_convolution(const pjrt::Client& client) {
  const ops::ConvolutionKernels& names = ops::kGroupedConvolutionKernels;
  pjrt::register_host_function<forward>(client, names.forward);
  pjrt::register_host_function<input_gradient>(client, names.input_gradient);
  pjrt::register_host_function<weight_gradient>(client, names.weight_gradient);
}

}  // namespace torch_pjrt::kernels
