#include "dispatch/decomposition.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/process.h"
#include "tensor/tensor.h"
#include "trace/capture.h"

namespace torch_pjrt::dispatch {
namespace {

struct Decompositions {
  std::function<bool(const c10::OperatorHandle&)> exists;
  Decompose run;
};

const NoDestructor<Decompositions> kDecompositions;
thread_local std::vector<std::string> in_progress;

bool is_recordable(const c10::FunctionSchema& schema) {
  const auto is_tensor = [](const c10::Argument& result) {
    return *result.type() == *c10::TensorType::get();
  };
  const auto is_view_or_device = [](const c10::Argument& argument) {
    return (argument.alias_info() != nullptr && !is_written(argument)) ||
           c10::DeviceObjType::get()->isSubtypeOf(*argument.type());
  };
  return std::ranges::all_of(schema.returns(), is_tensor) &&
         std::ranges::none_of(schema.arguments(), is_view_or_device);
}

at::Tensor new_array(const Type& type) {
  return tensor::new_tensor(ir::Geometry::contiguous(type));
}

// A primitive sees plain arrays, so the stand-ins and results are contiguous whatever the call's
// are.
bool capture_into(CallPlan& plan, const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                  const CallShapes& shapes) {
  plan_returns(shapes, plan);
  const std::vector<ir::Geometry>& geometries = shapes.geometries;
  trace::Capture capture;
  std::vector<at::Tensor> stand_ins;
  torch::jit::Stack stack;
  for (const c10::IValue& value : values) {
    stack.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_xla()) return tensor;
      const Type type = tensor::geometry_of(tensor).type();
      stand_ins.push_back(new_array(type));
      if (type.numel() != 0 && !shapes.arguments[stand_ins.size() - 1].is_out) {
        plan.reads.push_back(stand_ins.size() - 1);
        capture.add_operand(tensor::storage_of(stand_ins.back()), type);
      }
      return stand_ins.back();
    }));
  }
  const auto returned = kDecompositions->run(op, stack);
  if (!returned || returned->size() != plan.returns.size()) return false;

  std::vector<at::Tensor> written;
  for (size_t i = 0; i < returned->size(); ++i) {
    const std::optional<size_t> position = plan.returns[i];
    if (!position || geometries[*position].extent == 0) continue;
    const std::optional<at::Tensor>& value = (*returned)[i];
    const Type type = geometries[*position].type();
    if (!value || value->numel() != type.numel()) return false;
    written.push_back(new_array(type).copy_(value->reshape(type.dims)));
  }
  for (size_t i : plan.reads) {
    if (std::ranges::count(plan.writes, i) != 0 ||
        !capture.is_changed(tensor::storage_of(stand_ins[i])))
      continue;
    plan.writes.push_back(i);
    written.push_back(stand_ins[i]);
  }
  if (written.empty()) return true;

  std::vector<trace::Capture::Result> results;
  for (const at::Tensor& tensor : written) {
    results.push_back({&tensor::storage_of(tensor), tensor::geometry_of(tensor).type()});
  }
  const trace::Capture::Captured captured = capture.finish(results);
  const auto geometries_of = [&](const std::vector<size_t>& tensors) {
    std::vector<ir::Geometry> chosen;
    for (size_t i : tensors) chosen.push_back(geometries[i]);
    return chosen;
  };
  plan.primitive = captured.primitive(op.operator_name().name, geometries_of(plan.reads),
                                      geometries_of(plan.writes));
  plan.random_keys = captured.random_keys;
  for (const trace::ValuePtr& constant : captured.constants) plan.constants.emplace_back(constant);
  return true;
}

}  // namespace

void set_decompositions(std::function<bool(const c10::OperatorHandle&)> exists, Decompose run) {
  *kDecompositions = {std::move(exists), std::move(run)};
}

bool has_decomposition(const c10::OperatorHandle& op) {
  return is_recordable(op.schema()) && kDecompositions->exists(op);
}

bool is_being_decomposed(const c10::OperatorHandle& op) {
  return std::ranges::count(in_progress, op.operator_name().name) != 0;
}

CallPlan plan_decomposition(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  bool has_lazy_flags = false;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      has_lazy_flags |= tensor.is_xla() && (tensor.is_conj() || tensor.is_neg());
      return tensor;
    });
  }
  if (has_lazy_flags) return {.runs_on_cpu = true};
  CallShapes shapes;
  try {
    shapes = probe(op, values, nullptr);
  } catch (const c10::Error&) {
    return {.runs_on_cpu = true};  // It may only dislike zeros; else it raises there too.
  }
  in_progress.push_back(op.operator_name().name);
  const auto done = c10::make_scope_exit([] { in_progress.pop_back(); });
  const c10::InferenceMode with_autograd(false);
  const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set,
                                                  c10::default_excluded_set);
  CallPlan plan;
  if (!capture_into(plan, op, values, shapes)) return {.runs_on_cpu = true};
  return plan;
}

}  // namespace torch_pjrt::dispatch
