#include "device/decomposition.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/process.h"
#include "device/tensor.h"
#include "graph/capture.h"

namespace torch_pjrt::device {
namespace {

struct Decompositions {
  std::function<bool(const c10::OperatorHandle&)> exists;
  Decompose run;
};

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

at::Tensor new_array(const Type& type) { return new_tensor(graph::Geometry::contiguous(type)); }

// A template sees plain arrays, so the stand-ins and results are contiguous whatever the call's
// are.
bool capture_into(Recipe& recipe, const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                  const CallShapes& shapes) {
  plan_returns(shapes, recipe);
  const std::vector<graph::Geometry>& geometries = shapes.geometries;
  graph::Capture capture;
  std::vector<at::Tensor> stand_ins;
  torch::jit::Stack stack;
  for (const c10::IValue& value : values) {
    stack.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_xla()) return tensor;
      const Type type = geometry_of(tensor).type();
      stand_ins.push_back(new_array(type));
      if (type.numel() != 0 && !shapes.arguments[stand_ins.size() - 1].is_out) {
        recipe.reads.push_back(stand_ins.size() - 1);
        capture.add_operand(storage_of(stand_ins.back()), type);
      }
      return stand_ins.back();
    }));
  }
  const auto returned = immortal<Decompositions>().run(op, stack);
  if (!returned || returned->size() != recipe.returns.size()) return false;

  std::vector<at::Tensor> written;
  for (size_t i = 0; i < returned->size(); ++i) {
    const std::optional<size_t> position = recipe.returns[i];
    if (!position || geometries[*position].extent == 0) continue;
    const std::optional<at::Tensor>& value = (*returned)[i];
    const Type type = geometries[*position].type();
    if (!value || value->numel() != type.numel()) return false;
    written.push_back(new_array(type).copy_(value->reshape(type.dims)));
  }
  for (size_t i : recipe.reads) {
    if (std::ranges::count(recipe.writes, i) != 0 || !capture.is_changed(storage_of(stand_ins[i])))
      continue;
    recipe.writes.push_back(i);
    written.push_back(stand_ins[i]);
  }
  if (written.empty()) return true;

  std::vector<graph::Capture::Result> results;
  for (const at::Tensor& tensor : written) {
    results.push_back({&storage_of(tensor), geometry_of(tensor).type()});
  }
  const graph::Capture::Captured captured = capture.finish(op.operator_name().name, results);
  graph::Template pattern = *captured.pattern;
  for (size_t i = 0; i < recipe.reads.size(); ++i)
    pattern.operands[i] = geometries[recipe.reads[i]];
  for (size_t i = 0; i < written.size(); ++i) pattern.results[i] = geometries[recipe.writes[i]];
  recipe.pattern = std::make_shared<const graph::Template>(std::move(pattern));
  recipe.random_keys = captured.random_keys;
  for (const graph::ValuePtr& constant : captured.constants)
    recipe.constants.emplace_back(constant);
  return true;
}

}  // namespace

void set_decompositions(std::function<bool(const c10::OperatorHandle&)> exists, Decompose run) {
  immortal<Decompositions>() = {std::move(exists), std::move(run)};
}

bool has_decomposition(const c10::OperatorHandle& op) {
  return is_recordable(op.schema()) && immortal<Decompositions>().exists(op);
}

bool is_being_decomposed(const c10::OperatorHandle& op) {
  return std::ranges::count(in_progress, op.operator_name().name) != 0;
}

Recipe decomposed_recipe(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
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
  Recipe recipe;
  if (!capture_into(recipe, op, values, shapes)) return {.runs_on_cpu = true};
  return recipe;
}

}  // namespace torch_pjrt::device
