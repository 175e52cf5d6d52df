// The tuned kernels. Each op has a plain lowering too, which other targets use.
#pragma once

#include "cpu/kernel.h"

namespace torch_pjrt::cpu {

extern const Kernel kAdam;
extern const Kernel kAddRows;
extern const Kernel kAtenMatmul;
extern const Kernel kAttention;
extern const Kernel kAttentionBackward;
extern const Kernel kColumnSums;
extern const Kernel kConcatenate;
extern const Kernel kConvolution;
extern const Kernel kConvolutionInputGradient;
extern const Kernel kConvolutionWeightGradient;
extern const Kernel kDepthwiseConvolution;
extern const Kernel kDepthwiseConvolutionInputGradient;
extern const Kernel kDepthwiseConvolutionWeightGradient;
extern const Kernel kGelu;
extern const Kernel kGeluBackward;
extern const Kernel kGradientSums;
extern const Kernel kGroupedConvolution;
extern const Kernel kGroupedConvolutionInputGradient;
extern const Kernel kGroupedConvolutionWeightGradient;
extern const Kernel kLayerNorm;
extern const Kernel kLayerNormBackward;
extern const Kernel kMatmul;
extern const Kernel kMaxPool;
extern const Kernel kMaximum;
extern const Kernel kMoments;
extern const Kernel kRecur;
extern const Kernel kRecurBackward;
extern const Kernel kResample;
extern const Kernel kScan;
extern const Kernel kSoftmax;
extern const Kernel kSoftmaxBackward;
extern const Kernel kSort;
extern const Kernel kSum;
extern const Kernel kThinAttention;
extern const Kernel kTranspose;
extern const Kernel kUnpool;

// With fewer rows, columns or queries, a product is nearly one with a vector.
constexpr int64_t kSmallestWideSide = 4;

// Else ATen's sum is as quick, or the sums would not stay in the cache.
constexpr bool suits_column_sums(int64_t rows, int64_t columns) {
  return rows >= 32 && columns >= 16 && columns <= int64_t{1} << 15;
}

// The most taps times pixels for which a convolution keeps a table of the padding.
constexpr int64_t kLargestPaddingTable = int64_t{1} << 20;

}  // namespace torch_pjrt::cpu
