// The remaining tuned kernels that are quicker than ATen's.
#include <ATen/ATen.h>

#include "interpret/tuned.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

template <bool kDecoupled>
bool adam(const OwnCall& call) {
  if (!suits_float32_kernels(call) ||
      !std::ranges::all_of(call.evaluation.result_geometries, &ir::Geometry::is_stored_row_major) ||
      call.find("amsgrad")->toBool() || call.find("maximize")->toBool() ||
      call.find("found_inf") != nullptr || call.find("grad_scale") != nullptr) {
    return false;
  }
  const auto only = [&](const char* name) -> Tensor {
    return call.find(name)->toListRef()[0].toTensor();
  };
  std::vector<Tensor> operands = {only("self"), only("exp_avgs"), only("exp_avg_sqs"),
                                  only("grads").contiguous()};
  std::array<double, 6> settings{};
  size_t next = 0;
  for (const char* name : {"lr", "beta1", "beta2", "weight_decay", "eps"}) {
    const c10::IValue& value = *call.find(name);
    settings.at(next++) = value.isTensor() ? value.toTensor().item<double>() : value.toDouble();
  }
  const Tensor steps = only("state_steps");
  settings.back() = steps.item<double>();
  std::vector<cpu::Array> arrays;
  const int64_t count = operands[0].numel();
  for (const Tensor& each : operands) arrays.push_back({each.data_ptr(), DType::kF32, {&count, 1}});
  for (double& setting : settings) arrays.push_back({&setting, DType::kF64, {}});
  run_kernel(cpu::kAdam, arrays, {arrays.data(), 3}, {kDecoupled ? 1 : 0});
  return true;
}

bool sort(const OwnCall& call) {
  constexpr int64_t kShortestRow = 256;
  const Tensor& self = call.tensor(0);
  const int64_t axis = call.find("dim")->toInt();
  if (self.scalar_type() != at::kFloat || self.dim() == 0 || self.size(axis) < kShortestRow ||
      self.size(axis) > INT32_MAX || !allows_kernels(call)) {
    return false;
  }
  const KernelResult values(call.result(0).movedim(axis, -1), at::kFloat);
  const KernelResult positions(call.result(1).movedim(axis, -1), at::kLong);
  const auto rows = [&](const Tensor& x) { return x.view({-1, self.size(axis)}); };
  run_on_tensors(cpu::kSort, rows(self.movedim(axis, -1).contiguous()),
                 {rows(values.written), rows(positions.written)},
                 {call.find("descending")->toBool() ? 1 : 0});
  values.finish();
  positions.finish();
  return true;
}

}  // namespace

void add_other_tuned_kernels(OwnKernels& kernels) {
  kernels["aten::_fused_adam_"] = adam<false>;
  kernels["aten::_fused_adamw_"] = adam<true>;
  kernels["aten::sort"] = sort;
}

}  // namespace torch_pjrt::interpret
