// Float32 layer norm, and the sums of the other norms, each in one trip through memory.
#include <array>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu/column_sums.h"
#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

[[gnu::always_inline]] inline double squared(double x) { return x * x; }

TORCH_PJRT_WIDELY_VECTORIZED void normalize_rows(const KernelCall& call, Range rows) {
  const int64_t width = call.operand(0).dims[1];
  const auto count = static_cast<double>(width);
  const float* const input = floats(call.operand(0));
  const float* const weight = floats(call.operand(1));
  const float* const bias = floats(call.operand(2));
  float* const output = floats(call.result(0));
  float* const means = floats(call.result(1));
  float* const scales = floats(call.result(2));
  const auto epsilon = std::bit_cast<double>(call.config[0]);
  for (int64_t row = rows.start; row < rows.end(); ++row) {
    const float* const x = input + row * width;
    const double center = wide_sum_over(width, [&](int64_t i) { return x[i]; }) / count;
    const double squares = wide_sum_over(width, [&](int64_t i) { return squared(x[i] - center); });
    const auto mean = static_cast<float>(center);
    const double wide_scale = 1 / std::sqrt(squares / count + epsilon);
    const auto scale = static_cast<float>(wide_scale);
    float* const y = output + row * width;
    if (wide_scale < std::numeric_limits<float>::min()) {
      // As a float32, the scale would be flushed to zero.
      for (int64_t i = 0; i < width; ++i)
        y[i] = static_cast<float>((x[i] - center) * wide_scale) * weight[i] + bias[i];
    } else {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
    }
    means[row] = mean;
    scales[row] = scale;
  }
}

// ([row, column], weight, bias) -> (output, mean, inverse deviation), given epsilon's bits.
void layer_norm(const KernelCall& call) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  for_each_range(call, dims[0], dims[1], [&](Range rows) { normalize_rows(call, rows); });
}

// Adds the rows' share of the weight's gradient to `sums`, and the bias's after it.
TORCH_PJRT_WIDELY_VECTORIZED void differentiate_rows(const KernelCall& call, Range rows,
                                                     float* sums) {
  const int64_t width = call.operand(0).dims[1];
  const auto count = static_cast<double>(width);
  const float* const grads = floats(call.operand(0));
  const float* const input = floats(call.operand(1));
  const float* const weight = floats(call.operand(2));
  const float* const means = floats(call.operand(3));
  const float* const scales = floats(call.operand(4));
  float* const output = floats(call.result(0));
  for (int64_t row = rows.start; row < rows.end(); ++row) {
    const float* const grad = grads + row * width;
    const float* const x = input + row * width;
    const float mean = means[row];
    const float scale = scales[row];
    const auto shift =
        static_cast<float>(sum_over(width, [&](int64_t i) { return grad[i] * weight[i]; }) / count);
    const auto slope = static_cast<float>(
        sum_over(width, [&](int64_t i) { return grad[i] * weight[i] * (x[i] - mean); }) * scale /
        count);
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const float normal = (x[i] - mean) * scale;
      const float given = grad[i];
      output[row * width + i] = (given * weight[i] - shift - normal * slope) * scale;
      sums[i] += given * normal;
      sums[width + i] += given;
    }
  }
}

// (grad, input, weight, mean, inverse deviation) -> the gradients of input, weight and bias.
void layer_norm_backward(const KernelCall& call) {
  constexpr int64_t kRowsPerTask = 128;
  const int64_t rows = call.operand(0).dims[0];
  const int64_t width = call.operand(0).dims[1];
  const int64_t tasks = parts_in(rows, kRowsPerTask);
  std::vector<float> sums(tasks * 2 * width);
  for_each_task(call, threads_for(call, rows * width * kElementCost), tasks, [&](int64_t task) {
    differentiate_rows(call, Range::part(task, tasks, rows), &sums[task * 2 * width]);
  });
  for (int64_t task = 1; task < tasks; ++task) {
    for (int64_t i = 0; i < 2 * width; ++i) sums[i] += sums[task * 2 * width + i];
  }
  std::copy_n(sums.data(), width, floats(call.result(1)));
  std::copy_n(sums.data() + width, width, floats(call.result(2)));
}

// Sums over the first and last axes of [sample, channel, place]. A term is given its position.
template <typename Term>
[[gnu::always_inline]] inline double sum_over_channel(std::span<const int64_t> dims,
                                                      int64_t channel, const Term& term) {
  double total = 0;
  for (int64_t sample = 0; sample < dims[0]; ++sample) {
    const int64_t first = (sample * dims[1] + channel) * dims[2];
    total += wide_sum_over(dims[2], [&](int64_t i) { return term(first + i); });
  }
  return total;
}

void store_moments(const KernelCall& call, int64_t channel, double mean, double squares) {
  const double variance = squares / std::bit_cast<double>(call.config[0]);
  floats(call.result(0))[channel] = static_cast<float>(mean);
  floats(call.result(1))[channel] = static_cast<float>(variance);
  floats(call.result(2))[channel] = static_cast<float>(std::sqrt(variance));
}

constexpr int64_t kFewestPlaces = 16;

// With few places, a vector spans several channels, and the loop goes down the samples.
TORCH_PJRT_WIDELY_VECTORIZED void find_moments_across(const KernelCall& call, Range channels) {
  constexpr int64_t kWidth = 1024;
  const std::span<const int64_t> dims = call.operand(0).dims;
  const int64_t places = dims[2];
  const auto count = static_cast<double>(dims[0] * places);
  std::array<double, kWidth> means;
  std::array<double, kWidth> sums;
  for (int64_t first = channels.start; first < channels.end(); first += kWidth / places) {
    const int64_t width = std::min(kWidth / places, channels.end() - first) * places;
    const float* const start = floats(call.operand(0)) + first * places;
    const auto total_at = [&](int64_t i) {
      return std::accumulate(&sums[i], &sums[i] + places, 0.0);
    };
    std::fill_n(sums.begin(), width, 0);
    for (int64_t sample = 0; sample < dims[0]; ++sample) {
      const float* const x = start + sample * dims[1] * places;
      for (int64_t i = 0; i < width; ++i) sums[i] += x[i];
    }
    for (int64_t i = 0; i < width; i += places) std::fill_n(&means[i], places, total_at(i) / count);
    std::fill_n(sums.begin(), width, 0);
    for (int64_t sample = 0; sample < dims[0]; ++sample) {
      const float* const x = start + sample * dims[1] * places;
      for (int64_t i = 0; i < width; ++i) sums[i] += squared(x[i] - means[i]);
    }
    for (int64_t i = 0; i < width; i += places)
      store_moments(call, first + i / places, means[i], total_at(i));
  }
}

TORCH_PJRT_WIDELY_VECTORIZED void find_moments(const KernelCall& call, Range channels) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  if (dims[2] < kFewestPlaces) {
    find_moments_across(call, channels);
    return;
  }
  const float* const x = floats(call.operand(0));
  const auto count = static_cast<double>(dims[0] * dims[2]);
  for (int64_t channel = channels.start; channel < channels.end(); ++channel) {
    const double mean = sum_over_channel(dims, channel, [&](int64_t i) { return x[i]; }) / count;
    store_moments(call, channel, mean,
                  sum_over_channel(dims, channel, [&](int64_t i) { return squared(x[i] - mean); }));
  }
}

TORCH_PJRT_WIDELY_VECTORIZED void find_gradient_sums(const KernelCall& call, Range channels) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  const float* const grad = floats(call.operand(0));
  const float* const x = floats(call.operand(1));
  for (int64_t channel = channels.start; channel < channels.end(); ++channel) {
    const float mean = floats(call.operand(2))[channel];
    double total = 0;
    double moment = 0;
    for (int64_t sample = 0; sample < dims[0]; ++sample) {
      const int64_t first = (sample * dims[1] + channel) * dims[2];
#pragma omp simd reduction(+ : total, moment)
      for (int64_t i = first; i < first + dims[2]; ++i) {
        total += grad[i];
        moment += grad[i] * (x[i] - mean);
      }
    }
    floats(call.result(0))[channel] = static_cast<float>(total);
    floats(call.result(1))[channel] = static_cast<float>(moment);
  }
}

template <void (*kWork)(const KernelCall&, Range)>
void for_each_channel(const KernelCall& call) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  for_each_range(call, dims[1], dims[0] * dims[2], [&](Range channels) { kWork(call, channels); });
}

void moments(const KernelCall& call) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  if (dims[2] != 1 || dims[0] < dims[1]) return for_each_channel<find_moments>(call);
  const float* const x = floats(call.operand(0));
  std::vector<double> means =
      sum_down_columns(call, dims[0], dims[1], [x](int64_t i, int64_t) -> double { return x[i]; });
  for (double& mean : means) mean /= static_cast<double>(dims[0]);
  const std::vector<double> squares = sum_down_columns(
      call, dims[0], dims[1],
      [x, mean = means.data()](int64_t i, int64_t j) { return squared(x[i] - mean[j]); });
  for (int64_t j = 0; j < dims[1]; ++j) store_moments(call, j, means[j], squares[j]);
}

void gradient_sums(const KernelCall& call) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  if (dims[2] != 1) return for_each_channel<find_gradient_sums>(call);
  const float* const grad = floats(call.operand(0));
  const float* const x = floats(call.operand(1));
  const float* const mean = floats(call.operand(2));
  std::ranges::copy(sum_down_columns(call, dims[0], dims[1],
                                     [=](int64_t i, int64_t) -> double { return grad[i]; }),
                    floats(call.result(0)));
  std::ranges::copy(
      sum_down_columns(call, dims[0], dims[1],
                       [=](int64_t i, int64_t j) -> double { return grad[i] * (x[i] - mean[j]); }),
      floats(call.result(1)));
}

}  // namespace

const Kernel kLayerNorm{
    "torch_pjrt.layer_norm", {f32(2), f32(1), f32(1)}, {f32(2), f32(1), f32(1)}, layer_norm};
const Kernel kLayerNormBackward{.name = "torch_pjrt.layer_norm_backward",
                                .operands = {f32(2), f32(2), f32(1), f32(1), f32(1)},
                                .results = {f32(2), f32(1), f32(1)},
                                .run = layer_norm_backward,
                                .may_overwrite = true};
// ([sample, channel, place]) -> each channel's mean, variance and deviation, given the bits of the
// variance's divisor.
const Kernel kMoments{"torch_pjrt.moments", {f32(3)}, {f32(), f32(), f32()}, moments};
// (grad, input, mean) -> each channel's sums of grad and of grad * (input - mean).
const Kernel kGradientSums{
    "torch_pjrt.gradient_sums", {f32(3), f32(3), f32()}, {f32(), f32()}, gradient_sums};

}  // namespace torch_pjrt::cpu
