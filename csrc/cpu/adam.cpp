// Adam's update in one trip through memory. XLA makes one for each of the three results.
#include "cpu/denormals.h"
#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

TORCH_PJRT_WIDELY_VECTORIZED void update_by_adam(const KernelCall& call, Range some) {
  const auto setting = [&](size_t i) { return *static_cast<double*>(call.operand(4 + i).data); };
  const double rate = setting(0);
  const double beta1 = setting(1);
  const double beta2 = setting(2);
  const double count = setting(5);
  const bool is_decoupled = call.config[0] != 0;
  const auto decay = static_cast<float>(is_decoupled ? 0 : setting(3));
  const auto kept = static_cast<float>(is_decoupled ? 1 - rate * setting(3) : 1);
  const auto epsilon = static_cast<float>(setting(4));
  // As lerp does, the mean moves from the nearer end, so that a beta1 of zero gives the gradient.
  const bool from_mean = beta1 > 0.5;
  const auto mean_rate = static_cast<float>(from_mean ? 1 - beta1 : -beta1);
  const auto square_rate = static_cast<float>(1 - beta2);
  const auto square_kept = static_cast<float>(beta2);
  const auto correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, count)));
  const auto step = static_cast<float>(rate / (1 - std::pow(beta1, count)));
  float* const parameters = floats(call.result(0));
  float* const means = floats(call.result(1));
  float* const squares = floats(call.result(2));
  const float* const grads = floats(call.operand(3));
#pragma omp simd
  for (int64_t i = some.start; i < some.start + some.size; ++i) {
    const float parameter = parameters[i];
    const float grad = grads[i] + (decay == 0 ? 0 : decay * parameter);
    const float mean = means[i] = (from_mean ? means[i] : grad) + mean_rate * (grad - means[i]);
    const float square = squares[i] = squares[i] * square_kept + square_rate * grad * grad;
    parameters[i] = parameter * kept - step * mean / (std::sqrt(square) * correction + epsilon);
  }
}

// (parameter, mean, square, grad, then as float64: rate, beta1, beta2, decay, epsilon, count) ->
// the first three, in place. The configuration says whether the decay is decoupled.
void adam(const KernelCall& call) {
  constexpr int64_t kArrays = 4;
  int64_t count = 1;
  for (int64_t size : call.result(0).dims) count *= size;
  // In whole vectors, so that the number of threads cannot change which code an element meets.
  constexpr int64_t kUnit = 64;
  for_each_range(call, parts_in(count, kUnit), kUnit * kArrays, [&](Range units) {
    const ScopedFlushDenormals as_under_either_executor;
    const int64_t start = units.start * kUnit;
    update_by_adam(call, {start, std::min(units.size * kUnit, count - start)});
  });
}

}  // namespace

const Kernel kAdam{"torch_pjrt.adam",
                   {f32(),
                    f32(),
                    f32(),
                    f32(),
                    {DType::kF64, 0},
                    {DType::kF64, 0},
                    {DType::kF64, 0},
                    {DType::kF64, 0},
                    {DType::kF64, 0},
                    {DType::kF64, 0}},
                   {f32(), f32(), f32()},
                   adam,
                   3};

}  // namespace torch_pjrt::cpu
