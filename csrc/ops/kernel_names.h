// The names under which lowerings call the kernels of csrc/kernels.
#pragma once

#include <cstdint>

namespace torch_pjrt::ops {

struct ConvolutionKernels {
  const char* forward;
  const char* input_gradient;
  const char* weight_gradient;
};

constexpr ConvolutionKernels kConvolutionKernels = {"torch_pjrt.convolution",
                                                    "torch_pjrt.convolution_input_gradient",
                                                    "torch_pjrt.convolution_weight_gradient"};
constexpr ConvolutionKernels kGroupedConvolutionKernels = {
    "torch_pjrt.grouped_convolution", "torch_pjrt.grouped_convolution_input_gradient",
    "torch_pjrt.grouped_convolution_weight_gradient"};
constexpr const char* kProductKernel = "torch_pjrt.product";
constexpr const char* kThinProductKernel = "torch_pjrt.thin_product";
constexpr const char* kScanKernel = "torch_pjrt.scan";
constexpr const char* kMaxPoolKernel = "torch_pjrt.max_pool";
constexpr const char* kUnpoolKernel = "torch_pjrt.unpool";
constexpr const char* kAttentionKernel = "torch_pjrt.attention";
constexpr const char* kAttentionBackwardKernel = "torch_pjrt.attention_backward";
constexpr const char* kLayerNormKernel = "torch_pjrt.layer_norm";
constexpr const char* kLayerNormBackwardKernel = "torch_pjrt.layer_norm_backward";
constexpr const char* kMomentsKernel = "torch_pjrt.moments";
constexpr const char* kGradientSumsKernel = "torch_pjrt.gradient_sums";
constexpr const char* kSoftmaxKernel = "torch_pjrt.softmax";
constexpr const char* kSoftmaxBackwardKernel = "torch_pjrt.softmax_backward";
constexpr const char* kAdamKernel = "torch_pjrt.adam";
constexpr const char* kSumKernel = "torch_pjrt.sum";
constexpr const char* kMaximumKernel = "torch_pjrt.maximum";

// The most taps times pixels for which a convolution's kernel keeps a table of the padding.
constexpr int64_t kLargestPaddingTable = int64_t{1} << 20;

}  // namespace torch_pjrt::ops
