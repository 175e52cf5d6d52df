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
    const auto power = [&](int64_t i)
                           __attribute__((always_inline)) { return exponential(x[i] - largest); };
    if (is_logarithm) {
      const float correction = std::log(static_cast<float>(sum_over(width, power)));
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) y[i] = x[i] - largest - correction;
    } else {
      const float factor =
          1 / static_cast<float>(sum_over(width, [&](int64_t i) { return y[i] = power(i); }));
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) y[i] *= factor;
    }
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

const Kernel kSoftmax{.name = "torch_pjrt.softmax",
                      .operands = {f32(2)},
                      .results = {f32(2)},
                      .run = for_each_row<softmax_rows>,
                      .may_overwrite = true};
const Kernel kSoftmaxBackward{.name = "torch_pjrt.softmax_backward",
                              .operands = {f32(2), f32(2)},
                              .results = {f32(2)},
                              .run = for_each_row<softmax_gradient_rows>,
                              .in_place = 1,
                              .may_overwrite = true};

}  // namespace torch_pjrt::cpu
