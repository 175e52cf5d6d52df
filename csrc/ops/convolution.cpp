// Convolutions of any rank. A transposed one is the gradient of a plain one, and the reverse.
#include "cpu/depthwise.h"
#include "cpu/kernels.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

constexpr hlo::ConvolutionAxes kPlain{.batch = 0, .feature = 1};
constexpr hlo::ConvolutionAxes kSwapped{.batch = 1, .feature = 0};

// The kernels for groups share out the batch, so a smaller one would leave threads idle.
constexpr int64_t kSmallestTunedBatch = 4;

struct ConvolutionKernels {
  const cpu::Kernel& forward;
  const cpu::Kernel& input_gradient;
  const cpu::Kernel& weight_gradient;
};

constexpr ConvolutionKernels kConvolutionKernels{cpu::kConvolution, cpu::kConvolutionInputGradient,
                                                 cpu::kConvolutionWeightGradient};
constexpr ConvolutionKernels kGroupedConvolutionKernels{cpu::kGroupedConvolution,
                                                        cpu::kGroupedConvolutionInputGradient,
                                                        cpu::kGroupedConvolutionWeightGradient};
constexpr ConvolutionKernels kDepthwiseKernels{cpu::kDepthwiseConvolution,
                                               cpu::kDepthwiseConvolutionInputGradient,
                                               cpu::kDepthwiseConvolutionWeightGradient};

// [sample, channel, ...] as a matrix with a column for each channel.
Op by_pixels(Op x) {
  return reshape(transpose(x, channels_last_order(x.rank())), {x.numel() / x.dim(1), x.dim(1)});
}

Op from_pixels(Op x, const Dims& dims) {
  const Dims order = channels_last_order(std::ssize(dims));
  return transpose(reshape(x, pick(dims, order)), inverse_permutation(order));
}

// These two change the layout, and not the value.
Op laid_channels_first(Op x) {
  if (!has_channels_last(x) || x.dtype() != DType::kF32) return x;
  const int64_t pixels = x.numel() / x.dim(0) / x.dim(1);
  const Op stored = reshape(by_pixels(x), {x.dim(0), pixels, x.dim(1)});
  return reshape(
      cpu::kTranspose.lower({stored}, {}, {{DType::kF32, {x.dim(0), x.dim(1), pixels}}})[0],
      x.dims());
}

Op laid_channels_last(Op x) {
  const int64_t pixels = x.numel() / x.dim(0) / x.dim(1);
  const Op planes = reshape(x, {x.dim(0), x.dim(1), pixels});
  return from_pixels(
      cpu::kTranspose.lower({planes}, {}, {{DType::kF32, {x.dim(0), pixels, x.dim(1)}}})[0],
      x.dims());
}

class Convolution {
 public:
  explicit Convolution(const Call& call)
      : spatial_(call.type_of("weight").rank() - 2),
        stride_(call.integers("stride", spatial_)),
        padding_(call.integers("padding", spatial_)),
        dilation_(call.integers("dilation", spatial_)),
        groups_(call.integer("groups")),
        config_(joined(joined({groups_}, stride_), joined(padding_, dilation_))),
        kernels_(kernels_for(call)),
        workspace_bytes_(workspace_bytes_of(call)) {}

  // Our own kernels widen a weight a block at a time.
  Op weight_of(Call& call) const {
    const bool is_own = kernels_ != nullptr && kernels_ != &kGroupedConvolutionKernels;
    return is_own ? call.tensor("weight") : call.factor("weight");
  }

  Op forward(Op x, Op weight, const Dims& output) const {
    if (kernels_ != nullptr) return kernel(kernels_->forward, x, weight, output);
    const hlo::Window window{
        .strides = stride_, .low = padding_, .high = padding_, .window_dilation = dilation_};
    // A transposed convolution's output padding can add windows that its input does not have.
    return slice(convolution(x, weight, {kPlain, kPlain, kPlain, window, groups_}),
                 Dims(x.rank(), 0), output);
  }

  Op input_gradient(Op grad, Op weight, const Dims& input) const {
    if (kernels_ != nullptr) return kernel(kernels_->input_gradient, grad, weight, input);
    hlo::Window window{.input_dilation = stride_, .window_dilation = dilation_};
    for (int64_t i = 0; i < spatial_; ++i) {
      window.low.push_back(dilation_[i] * (weight.dim(i + 2) - 1) - padding_[i]);
      window.high.push_back(input[i + 2] - 1 + padding_[i] - stride_[i] * (grad.dim(i + 2) - 1));
    }
    // Each group's outputs become its inputs, so the groups move to the second axis.
    const Dims taps = pick(weight.dims(), range(2, weight.rank()));
    const int64_t outputs = weight.dim(0) / groups_;
    Op flipped = reverse(weight, range(2, weight.rank()));
    if (groups_ > 1) {
      flipped = reshape(
          transpose(reshape(flipped, {groups_, outputs, weight.dim(1) * product(taps)}), {1, 0, 2}),
          joined({outputs, input[1]}, taps));
    }
    return convolution(grad, flipped, {kPlain, kSwapped, kPlain, window, groups_});
  }

  Op weight_gradient(Op x, Op grad, const Dims& weight) const {
    if (kernels_ != nullptr) return kernel(kernels_->weight_gradient, x, grad, weight);
    hlo::Window window{.strides = dilation_, .low = padding_, .window_dilation = stride_};
    for (int64_t i = 0; i < spatial_; ++i) {
      const int64_t reach =
          dilation_[i] * (weight[i + 2] - 1) + stride_[i] * (grad.dim(i + 2) - 1) + 1;
      window.high.push_back(reach - x.dim(i + 2) - padding_[i]);
    }
    return convolution(x, grad, {kSwapped, kSwapped, kSwapped, window, 1, groups_});
  }

 private:
  const ConvolutionKernels* kernels_for(const Call& call) const {
    const Type& input = call.type_of("input");
    if (!call.builder().target.cpu_kernels || math_type_of(input.dtype) != DType::kF32)
      return nullptr;
    if (groups_ == 1) return &kConvolutionKernels;
    if (cpu::is_depthwise(call.type_of("weight").dims, config_)) return &kDepthwiseKernels;
    const bool is_tuned = !call.flag("transposed") && input.dims[0] >= kSmallestTunedBatch;
    return is_tuned ? &kGroupedConvolutionKernels : nullptr;
  }

  // Images with their channels last give a result with its channels last, as on the CPU.
  Op kernel(const cpu::Kernel& tuned, Op a, Op b, const Dims& result) const {
    const bool gives_weight = &tuned == &kernels_->weight_gradient;
    const bool channels_last = has_channels_last(a) || (gives_weight && has_channels_last(b));
    if (kernels_ == &kDepthwiseKernels) {
      const Dims images = channels_last ? channels_last_order(a.rank()) : range(0, a.rank());
      const Dims order = gives_weight ? range(0, a.rank()) : images;
      const Ops results = tuned.lower(
          {transpose(a, images), gives_weight ? transpose(b, images) : b},
          joined(config_, {channels_last ? 1 : 0}), {{DType::kF32, pick(result, order)}});
      return transpose(results[0], inverse_permutation(order));
    }
    if (channels_last && is_pointwise(gives_weight ? result : b.dims())) {
      if (gives_weight) return reshape(matmul_along(by_pixels(b), 0, by_pixels(a), 0), result);
      const Op weight = reshape(convert(b, DType::kF32), {b.dim(0), b.dim(1)});
      return from_pixels(
          matmul_along(by_pixels(a), 1, weight, &tuned == &kernels_->forward ? 1 : 0), result);
    }
    const Op made = tuned.lower({laid_channels_first(a), laid_channels_first(b)}, config_,
                                {{DType::kF32, result}}, workspace_bytes_)[0];
    return channels_last && !gives_weight ? laid_channels_last(made) : made;
  }

  bool is_pointwise(const Dims& weight) const {
    return groups_ == 1 && product(weight) == weight[0] * weight[1] && product(stride_) == 1 &&
           padding_ == Dims(spatial_, 0);
  }

  // The kernel's tables of offsets and of padding. ATen's, for groups, copies its operands.
  static int64_t workspace_bytes_of(const Call& call) {
    const Type& weight = call.type_of("weight");
    const Type& input = call.type_of("input");
    const Type& output = call.has("grad_output") ? call.type_of("grad_output") : call.result();
    if (call.integer("groups") != 1) return 4 * (input.numel() + output.numel() + weight.numel());
    const Dims spatial = range(2, weight.rank());
    const int64_t pixels = product(pick((call.flag("transposed") ? input : output).dims, spatial));
    const int64_t table = pixels * product(pick(weight.dims, spatial));
    return pixels * (8 + 4 * std::ssize(spatial)) +
           (table <= cpu::kLargestPaddingTable ? 4 * table : 0);
  }

  int64_t spatial_;
  Dims stride_;
  Dims padding_;
  Dims dilation_;
  int64_t groups_;
  Dims config_;
  const ConvolutionKernels* kernels_;
  int64_t workspace_bytes_;
};

Op convolve(Call& call) {
  const Convolution how(call);
  const Op x = call.factor("input");
  const Op weight = how.weight_of(call);
  const Op out = call.flag("transposed") ? how.input_gradient(x, weight, call.result().dims)
                                         : how.forward(x, weight, call.result().dims);
  return call.has("bias") ? out + along(call.tensor("bias", out.dtype()), 1, out.rank()) : out;
}

Results convolve_backward(Call& call) {
  const Convolution how(call);
  const bool transposed = call.flag("transposed");
  const Op grad = call.factor("grad_output");
  Results gradients = {{}, {}, {}};
  if (call.wants(0)) {
    const Op weight = how.weight_of(call);
    gradients.values[0] = transposed ? how.forward(grad, weight, call.result(0).dims)
                                     : how.input_gradient(grad, weight, call.result(0).dims);
  }
  if (call.wants(1)) {
    const Op x = call.factor("input");
    gradients.values[1] = how.weight_gradient(transposed ? grad : x, transposed ? x : grad,
                                              call.type_of("weight").dims);
  }
  if (call.wants(2))
    gradients.values[2] =
        sum_of(convert(grad, math_type_of(grad.dtype())), other_axes(grad.rank(), {1}));
  return gradients;
}

bool has_elements(const Signature& call) {
  return call.type_of("input").numel() != 0 && call.type_of("weight").numel() != 0;
}

}  // namespace

void add_convolution(Table& table) {
  table.add("convolution _convolution", convolve,
            {.derives_sizes = true, .contracts = true, .accepts = has_elements});
  table.add("convolution_backward", convolve_backward,
            {.derives_sizes = true, .contracts = true, .accepts = has_elements});
}

}  // namespace torch_pjrt::ops
