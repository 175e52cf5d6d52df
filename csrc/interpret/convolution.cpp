// Convolutions, where the tuned kernels are quicker than ATen's.
#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "cpu/depthwise.h"
#include "cpu/vectors.h"
#include "interpret/tuned.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

class TunedConvolution {
 public:
  // `first` is the position of the strides.
  TunedConvolution(const OwnCall& call, size_t first, const Tensor& weight)
      : rank_(weight.dim()),
        is_transposed_(call.arguments[first + 3].toBool()),
        config_{call.arguments[first + 5].toInt()} {
    for (size_t i = first; i < first + 3; ++i) {
      Dims each = call.arguments[i].toIntVector();
      each.resize(rank_ - 2, each[0]);
      config_ = joined(std::move(config_), each);
    }
    is_depthwise_ = cpu::is_depthwise(weight.sizes(), config_);
    const bool channels_last =
        !std::ranges::all_of(call.evaluation.result_geometries, &ir::Geometry::is_stored_row_major);
    // oneDNN is the quicker where it has nothing to rearrange, or has instructions for bfloat16.
    const bool is_slower =
        channels_last || (weight.scalar_type() == at::kBFloat16 && cpu::has_bfloat16_pairs());
    serves = at::toOpMathType(weight.scalar_type()) == at::kFloat && allows_kernels(call) &&
             (is_depthwise_ || (config_[0] == 1 && !is_slower));
    order_ = channels_last ? joined(joined({0}, range(2, rank_)), {1}) : range(0, rank_);
    if (is_depthwise_) config_.push_back(channels_last ? 1 : 0);
  }

  // From the input to the output, or from the output's gradient to the input's.
  void apply(bool is_backwards, const Tensor& from, const Tensor& weight, const Tensor& to,
             const Tensor& bias = {}) const {
    const cpu::Kernel& forward = is_depthwise_ ? cpu::kDepthwiseConvolution : cpu::kConvolution;
    const cpu::Kernel& backward =
        is_depthwise_ ? cpu::kDepthwiseConvolutionInputGradient : cpu::kConvolutionInputGradient;
    const KernelResult result(to.permute(order_), at::kFloat);
    run_on_tensors(is_backwards != is_transposed_ ? backward : forward,
                   {stored(from), weight.contiguous()}, result.written, config_);
    if (bias.defined())
      result.written.add_(bias.reshape(joined({1, -1}, Dims(rank_ - 2, 1))).permute(order_));
    result.finish();
  }

  void weight_gradient(const Tensor& input, const Tensor& grad, const Tensor& to) const {
    const KernelResult result(to, at::kFloat);
    run_on_tensors(
        is_depthwise_ ? cpu::kDepthwiseConvolutionWeightGradient : cpu::kConvolutionWeightGradient,
        {stored(is_transposed_ ? grad : input), stored(is_transposed_ ? input : grad)},
        result.written, config_);
    result.finish();
  }

  // The same images, lying as the kernels want them.
  Tensor arranged(const Tensor& images) const {
    return stored(images).permute(inverse_permutation(order_));
  }

  bool serves;

 private:
  Tensor stored(const Tensor& images) const {
    return images.permute(order_).to(at::kFloat).contiguous();
  }

  int64_t rank_;
  bool is_transposed_;
  bool is_depthwise_;
  Dims config_;
  // The axes of images, in the order in which the kernel has them.
  Dims order_;
};

bool convolve(const OwnCall& call) {
  const TunedConvolution convolution(call, 3, call.tensor(1));
  if (!convolution.serves) return false;
  const c10::IValue* bias = call.find("bias");
  convolution.apply(false, call.tensor(0), call.tensor(1), call.result(0),
                    bias != nullptr ? bias->toTensor() : Tensor());
  return true;
}

bool convolve_backward(const OwnCall& call) {
  const TunedConvolution convolution(call, 4, call.tensor(2));
  if (!convolution.serves) return false;
  const Tensor grad = convolution.arranged(call.tensor(0));
  if (const Tensor input = call.result(0); input.defined())
    convolution.apply(true, grad, call.tensor(2), input);
  if (const Tensor weight = call.result(1); weight.defined())
    convolution.weight_gradient(call.tensor(1), grad, weight);
  if (const Tensor bias = call.result(2); bias.defined())
    bias.copy_(grad.sum(other_axes(grad.dim(), {1})));
  return true;
}

}  // namespace

void add_convolution_kernels(OwnKernels& kernels) {
  kernels["aten::convolution"] = convolve;
  kernels["aten::convolution_backward"] = convolve_backward;
}

}  // namespace torch_pjrt::interpret
