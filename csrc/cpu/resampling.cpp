// Float32 interpolation along one axis, and its gradient. XLA gathers and scatters each element.
#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

// ([outer, length, inner], targets, origins, weights) -> [outer, another length, inner], in which
// place targets[i] is the sum of weights[i] times place origins[i].
void resample(const KernelCall& call) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  const int64_t inner = dims[2];
  const int64_t size = call.result(0).dims[1] * inner;
  const int64_t taps = call.operand(1).dims[0];
  const auto* const targets = static_cast<const int64_t*>(call.operand(1).data);
  const auto* const origins = static_cast<const int64_t*>(call.operand(2).data);
  const float* const weights = floats(call.operand(3));
  for_each_range(call, dims[0], taps * inner, [&](Range some) {
    with_widest_vectors([=, &call]<int> {
      for (int64_t i = some.start; i < some.end(); ++i) {
        const float* const from = floats(call.operand(0)) + i * dims[1] * inner;
        float* const to = floats(call.result(0)) + i * size;
        std::fill_n(to, size, 0.0F);
        for (int64_t tap = 0; inner == 1 && tap < taps; ++tap)
          to[targets[tap]] += weights[tap] * from[origins[tap]];
        for (int64_t tap = 0; inner > 1 && tap < taps; ++tap) {
          const float* const in = from + origins[tap] * inner;
          float* const out = to + targets[tap] * inner;
          const float weight = weights[tap];
#pragma omp simd
          for (int64_t j = 0; j < inner; ++j) out[j] += weight * in[j];
        }
      }
    });
  });
}

}  // namespace

const Kernel kResample{"torch_pjrt.resample",
                       {f32(3), {DType::kI64, 1}, {DType::kI64, 1}, f32(1)},
                       {f32(3)},
                       resample};

}  // namespace torch_pjrt::cpu
