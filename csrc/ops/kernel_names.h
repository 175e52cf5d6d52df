// The names under which lowerings call the kernels of csrc/kernels.
#pragma once

namespace torch_pjrt::ops {

constexpr const char* kConvolutionKernel = "torch_pjrt.convolution";
constexpr const char* kConvolutionInputGradientKernel = "torch_pjrt.convolution_input_gradient";
constexpr const char* kConvolutionWeightGradientKernel = "torch_pjrt.convolution_weight_gradient";
constexpr const char* kSumKernel = "torch_pjrt.sum";
constexpr const char* kMaximumKernel = "torch_pjrt.maximum";

}  // namespace torch_pjrt::ops
