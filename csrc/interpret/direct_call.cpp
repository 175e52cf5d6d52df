#include "interpret/direct_call.h"

#include <c10/util/SmallVector.h>

#include <algorithm>

#include "base/metrics.h"
#include "interpret/parallel.h"

namespace torch_pjrt::interpret {

void DirectCall::remember(const cpu::Kernel& kernel, const cpu::KernelCall& call,
                          const ir::Evaluation& evaluation) {
  // Where two operands start at one address, as in x @ x, it does not tell which was meant.
  const auto find = [](std::span<const cpu::Array> arrays, const auto& among, auto data_of) {
    std::vector<Argument> found;
    for (const cpu::Array& array : arrays) {
      auto* const data = static_cast<std::byte*>(array.data);
      if (std::ranges::count(among, data, data_of) != 1) break;
      found.push_back({static_cast<size_t>(std::ranges::find(among, data, data_of) - among.begin()),
                       array.dtype,
                       {array.dims.begin(), array.dims.end()},
                       {array.strides.begin(), array.strides.end()}});
    }
    return found;
  };
  if (kernel_.load(std::memory_order_relaxed) != nullptr) return;
  auto operands = find(call.operands, evaluation.operands, &ir::Evaluation::Operand::data);
  auto results = find(call.results, evaluation.results, &pjrt::Buffer::data);
  if (operands.size() != call.operands.size() || results.size() != call.results.size() ||
      results.size() != evaluation.results.size()) {
    return;
  }
  std::call_once(once_, [&] {
    operands_ = std::move(operands);
    results_ = std::move(results);
    config_.assign(call.config.begin(), call.config.end());
    scalars_.assign(evaluation.scalars.begin(), evaluation.scalars.end());
    kernel_.store(&kernel, std::memory_order_release);
  });
}

bool DirectCall::repeat(ir::Evaluation& evaluation, bool is_pointwise) const {
  const cpu::Kernel* const kernel = kernel_.load(std::memory_order_acquire);
  if (kernel == nullptr || !evaluation.target.cpu_kernels ||
      !std::ranges::equal(evaluation.scalars, scalars_, {}, &ir::Scalar::bits, &ir::Scalar::bits)) {
    return false;
  }
  if (kernel->may_overwrite) evaluation.try_reuse(results_[0].position, operands_[0].position);
  c10::SmallVector<cpu::Array, 8> operands;
  for (const Argument& each : operands_) {
    operands.push_back(each.at(evaluation.operands[each.position].data));
    if (is_pointwise) evaluation.try_reuse(0, each.position);
  }
  c10::SmallVector<cpu::Array, 3> results;
  for (const Argument& each : results_)
    results.push_back(each.at(evaluation.allocate(each.position)));
  static Counter& repeated = counter("RepeatedKernelCalls");
  repeated.fetch_add(1, std::memory_order_relaxed);
  kernel->run({operands, results, config_, aten_threads()});
  return true;
}

}  // namespace torch_pjrt::interpret
