// Adding chosen float32 rows into chosen rows, which is index_add, a bag of embeddings, and the
// gradient of any lookup. XLA's scatter has one thread, and needs the rows gathered first.
#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

// (sums, source, targets, origins, weights) -> the sums, in place: row targets[i] gains row
// origins[i] of the source, times weights[i]. A target that is out of range gains nothing. Each
// thread has rows of its own, and adds to them in the order of `i`.
void add_rows(const KernelCall& call) {
  constexpr int64_t kAhead = 16;
  const int64_t count = call.operand(2).dims[0];
  const int64_t width = call.result(0).dims[1];
  const auto* const targets = static_cast<const int64_t*>(call.operand(2).data);
  const auto* const origins = static_cast<const int64_t*>(call.operand(3).data);
  const float* const weights = call.operands.size() > 4 ? floats(call.operand(4)) : nullptr;
  const float* const source = floats(call.operand(1));
  float* const sums = floats(call.result(0));
  const int64_t threads = width < 16 ? 1 : threads_for(call, count * width * kElementCost);
  for_each_task(call, threads, threads, [&](int64_t task) {
    const Range own = Range::part(task, threads, call.result(0).dims[0]);
    with_widest_vectors([=]<int> {
      constexpr int64_t kBatch = 512;
      int64_t chosen[kBatch];
      for (int64_t first = 0; first < count; first += kBatch) {
        int64_t found = 0;  // Without a branch, which random targets would mispredict.
        for (int64_t i = first; i < std::min(first + kBatch, count); ++i) {
          chosen[found] = i;
          found += static_cast<uint64_t>(targets[i]) - own.start < static_cast<uint64_t>(own.size);
        }
        for (int64_t n = 0; n < found; ++n) {
          const int64_t later = chosen[std::min(n + kAhead, found - 1)];
          for (int64_t j = 0; j < std::min<int64_t>(width, 64); j += 16) {
            __builtin_prefetch(source + origins[later] * width + j);
            __builtin_prefetch(sums + targets[later] * width + j);
          }
          const float* const from = source + origins[chosen[n]] * width;
          float* const to = sums + targets[chosen[n]] * width;
          const float weight = weights != nullptr ? weights[chosen[n]] : 1;
#pragma omp simd
          for (int64_t j = 0; j < width; ++j) to[j] += weight * from[j];
        }
      }
    });
  });
}

}  // namespace

const Kernel kAddRows{"torch_pjrt.add_rows",
                      {f32(2), f32(2), {DType::kI64, 1}, {DType::kI64, 1}, {DType::kF32, 1, true}},
                      {f32(2)},
                      add_rows,
                      1};

}  // namespace torch_pjrt::cpu
