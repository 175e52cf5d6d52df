#include "interpret/adam.h"

#include <ATen/ATen.h>

#include "interpret/tuned.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

template <bool kDecoupled>
bool adam(const OwnCall& call) {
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

}  // namespace

bool bind_adam_kernel(BoundOp& bound) {
  const std::string& name = bound.op.operator_name().name;
  const bool is_decoupled = name == "aten::_fused_adamw_";
  if (!is_decoupled && name != "aten::_fused_adam_") return false;
  const auto is_set = [&](const char* option) {
    const size_t position = bound.op.schema().argumentIndexWithName(option).value_or(0);
    const c10::IValue& value = bound.arguments[position];
    return (value.isBool() && value.toBool()) ||
           std::ranges::count(bound.holes, position, &BoundOp::Hole::argument) != 0;
  };
  const auto is_plain = [](const BoundOp::Tensor& each) {
    const ir::Geometry& view = each.geometry;
    return view.dtype == DType::kF32 && !each.is_neg && view.stored.numel() != 0 &&
           (!each.result || view.is_stored_row_major());
  };
  if (!std::ranges::all_of(bound.tensors, is_plain) ||
      std::ranges::any_of(std::array{"amsgrad", "maximize", "found_inf", "grad_scale"}, is_set))
    return false;
  bound.own_kernel = is_decoupled ? adam<true> : adam<false>;
  bound.needs_own_kernel = true;
  return true;
}

}  // namespace torch_pjrt::interpret
