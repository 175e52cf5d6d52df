// Float32 softmax of the rows of a matrix. The configuration says whether it is the logarithm.
#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

// (input) -> output
TORCH_PJRT_WIDELY_VECTORIZED void softmax_rows(const KernelCall& call, Range rows) {
  const int64_t width = call.operand(0).dims[1];
  const float* x = floats(call.operand(0)) + rows.start * width;
  float* y = floats(call.result(0)) + rows.start * width;
  const bool is_logarithm = call.config[0] != 0;
  for (int64_t row = 0; row < rows.size; ++row, x += width, y += width) {
    float largest = -HUGE_VALF;  // A NaN is passed over here, and spoils the sum.
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < width; ++i) largest = x[i] > largest ? x[i] : largest;
    const auto sum = static_cast<float>(
        sum_over(width, [&](int64_t i) { return y[i] = exponential(x[i] - largest); }));
    const float correction = is_logarithm ? std::log(sum) : 1 / sum;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i)
      y[i] = is_logarithm ? x[i] - largest - correction : y[i] * correction;
  }
}

// (grad, output) -> the input's gradient, which may be in the place of grad.
TORCH_PJRT_WIDELY_VECTORIZED void softmax_gradient_rows(const KernelCall& call, Range rows) {
  const int64_t width = call.operand(0).dims[1];
  const float* grad = floats(call.operand(0)) + rows.start * width;
  const float* y = floats(call.operand(1)) + rows.start * width;
  float* out = floats(call.result(0)) + rows.start * width;
  const bool is_logarithm = call.config[0] != 0;
  for (int64_t row = 0; row < rows.size; ++row, grad += width, y += width, out += width) {
    if (is_logarithm) {
      const auto sum = static_cast<float>(sum_over(width, [&](int64_t i) { return grad[i]; }));
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) out[i] = grad[i] - exponential(y[i]) * sum;
    } else {
      const auto sum =
          static_cast<float>(sum_over(width, [&](int64_t i) { return grad[i] * y[i]; }));
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) out[i] = y[i] * (grad[i] - sum);
    }
  }
}

template <void (*kWork)(const KernelCall&, Range)>
void for_each_row(const KernelCall& call) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  for_each_range(call, dims[0], dims[1], [&](Range rows) { kWork(call, rows); });
}

}  // namespace

const Kernel kSoftmax{"torch_pjrt.softmax", {f32(2)}, {f32(2)}, for_each_row<softmax_rows>};
const Kernel kSoftmaxBackward{"torch_pjrt.softmax_backward",
                              {f32(2), f32(2)},
                              {f32(2)},
                              for_each_row<softmax_gradient_rows>,
                              1};

}  // namespace torch_pjrt::cpu
