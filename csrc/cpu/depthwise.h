#pragma once

#include <cstdint>
#include <span>

namespace torch_pjrt::cpu {

// Whether the depthwise kernels serve a convolution with this weight and configuration: the groups,
// strides, padding and dilation.
bool is_depthwise(std::span<const int64_t> weight, std::span<const int64_t> config);

}  // namespace torch_pjrt::cpu
