#include "device/lowered_op.h"

#include <ATen/native/IndexingUtils.h>
#include <ATen/native/Resize.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <forward_list>

#include "device/decomposition.h"
#include "device/errors.h"
#include "device/fallback.h"
#include "device/generator.h"
#include "device/guard.h"
#include "device/sequences.h"
#include "device/tensor.h"
#include "device/transfer.h"
#include "graph/capture.h"
#include "graph/runtime.h"

namespace torch_pjrt::device {
namespace {

bool is_mask(const c10::IValue& index) {
  return index.isTensor() && index.toTensor().defined() &&
         (index.toTensor().scalar_type() == at::kBool ||
          index.toTensor().scalar_type() == at::kByte);
}

// Takes (self, indices, values...). Writing one value under one mask needs no count of its
// elements; any other mask is read, and replaced by its positions.
void prepare_indices(std::span<c10::IValue> arguments) {
  if (!arguments[1].isOptionalTensorList()) {  // From TorchScript.
    c10::List<std::optional<at::Tensor>> plain;
    for (const c10::IValue& index : arguments[1].toListRef())
      plain.push_back(index.toOptional<at::Tensor>());
    arguments[1] = plain;
  }
  const c10::ArrayRef<c10::IValue> indices = arguments[1].toListRef();
  const auto is_given = [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined();
  };
  const bool fills = arguments.size() > 3 && arguments[2].toTensor().numel() == 1 &&
                     std::ranges::count_if(indices, is_given) == 1;
  if (!fills && std::ranges::any_of(indices, is_mask) &&
      std::ssize(indices) <= arguments[0].toTensor().dim()) {
    c10::List<std::optional<at::Tensor>> expanded;
    for (const at::Tensor& index :
         at::native::expandTensors(arguments[0].toTensor(), arguments[1].toOptionalTensorList())) {
      expanded.push_back(index.defined() ? std::optional(index) : std::nullopt);
    }
    arguments[1] = expanded;
  }
  arguments[1] = map_tensors(arguments[1], [](const at::Tensor& index) {
    return index.is_cpu() && index.dim() != 0 ? to_device(index) : index;
  });
}

double number_in(const graph::Scalar& scalar) {
  return scalar.dtype == DType::kF64 ? std::bit_cast<double>(scalar.bits)
                                     : static_cast<double>(scalar.bits);
}

// The CPU is asked about a scalar outside the dtype's range, once for each order of magnitude.
void check_scalars(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                   const ops::Traits* traits, const Recipe& recipe, const Arguments& arguments) {
  Words unusual;
  for (int64_t i = 0; i < std::ssize(arguments.scalars); ++i) {
    const double value = number_in(arguments.scalars[i]);
    // Every float type has the infinities and NaN.
    if (!std::isfinite(value) && recipe.lowest_scalar == -recipe.highest_scalar) continue;
    if (value >= recipe.lowest_scalar && value <= recipe.highest_scalar) continue;
    unusual.insert(unusual.end(), {i, std::bit_cast<int64_t>(value) >> 52});
  }
  if (unusual.empty()) return;
  recipe.accepted_scalars->find_or_make(unusual, [&] {
    probe(op, values, traits);
    return true;
  });
}

// No signature shows how the operands overlap, so the CPU is asked whenever they do.
void check_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                   const ops::Traits* traits, const Recipe& recipe, const Arguments& arguments) {
  const auto storage_at = [&](size_t i) {
    return arguments.tensors[i]->unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  };
  bool writes_input = false;
  for (size_t written : recipe.writes) {
    if (written >= arguments.tensors.size()) continue;
    for (size_t read = 0; read < arguments.tensors.size(); ++read) {
      const at::Tensor& target = *arguments.tensors[written];
      const at::Tensor& source = *arguments.tensors[read];
      if (read == written || storage_at(written) != storage_at(read)) continue;
      if (!recipe.resizes.empty() || has_partial_overlap(target, source)) {
        probe_overlap(op, values, traits, !recipe.resizes.empty());
        return;
      }
      writes_input = writes_input || target.storage_offset() == source.storage_offset();
    }
  }
  if (!writes_input || *recipe.may_write_input) return;
  probe_overlap(op, values, traits, false);
  *recipe.may_write_input = true;
}

void cut_after_backward() {
  thread_local int last_task = -1;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task < 0 || std::exchange(last_task, task) == task) return;
  torch::autograd::Engine::get_default_engine().queue_callback(
      [&runtime = graph::Runtime::get()] { with_torch_errors([&] { runtime.cut(); }); });
}

}  // namespace

void record_node(const graph::TemplatePtr& pattern, std::span<const graph::Place> operands,
                 std::span<const graph::Scalar> scalars, std::span<const graph::Place> results) {
  graph::Runtime& runtime = graph::Runtime::get();
  const graph::Length length = runtime.tape().record(pattern, operands, scalars, results);
  if (length == graph::Length::kShort || graph::Capture::current() != nullptr) return;
  if (length == graph::Length::kLong) cut_after_backward();
  if (length == graph::Length::kCutNow) with_torch_errors([&] { runtime.cut(); });
}

LoweredOp::LoweredOp(c10::OperatorHandle op, const ops::Lowering* lowering)
    : op_(std::move(op)),
      lowering_(lowering),
      traits_(lowering != nullptr ? lowering->traits : ops::Traits{}),
      roles_(roles_of(op_.schema(), traits_)),
      calls_(graph::counter(
          "xla::" + op_.operator_name().name.substr(op_.operator_name().name.rfind(':') + 1))) {}

void LoweredOp::record(torch::jit::Stack& stack) {
  // In a forked child this raises, before a probe hangs it in OpenMP.
  const DeviceScope scope = graph::Runtime::device_count() == 1
                                ? DeviceScope(0)
                                : on_device_of(op_, torch::jit::last(stack, roles_.size()));
  if (roles_.size() > 1 && roles_[1] == Role::kIndices) {
    prepare_indices(std::span(stack).last(roles_.size()));
  }
  if (Growth::exists() && run_if_bookkeeping(op_, stack)) return;
  const c10::ArrayRef<c10::IValue> values = torch::jit::last(stack, roles_.size());
  thread_local Words signature;
  Arguments arguments(op_, roles_, values, signature);
  if (lowering_ == nullptr) {  // A decomposition computes with its numbers, and branches on them.
    signature.push_back(current_device);  // And its constants are on one device.
    for (const graph::Scalar& scalar : arguments.scalars) signature.push_back(scalar.bits);
    arguments.scalars.clear();
  }
  const std::shared_ptr<const Recipe> recipe = recipes_.find_or_make(signature, [&] {
    return std::make_shared<const Recipe>(
        lowering_ != nullptr ? make_recipe(op_, *lowering_, roles_, values, arguments)
                             : decomposed_recipe(op_, values));
  });
  if (recipe->runs_on_cpu) {
    fall_back(op_, &stack);
    return;
  }
  const ops::Traits* traits = lowering_ != nullptr ? &traits_ : nullptr;
  check_scalars(op_, values, traits, *recipe, arguments);
  check_overlap(op_, values, traits, *recipe, arguments);

  auto& tensors = arguments.tensors;
  for (const auto& [position, geometry] : recipe->resizes) {
    at::native::resize_output_check(*tensors[position], geometry.sizes);
    set_geometry(*tensors[position], geometry.sizes, geometry.strides);
  }
  c10::SmallVector<at::Tensor, 3> made;
  for (const graph::Geometry& geometry : recipe->new_tensors) made.push_back(new_tensor(geometry));
  for (const at::Tensor& tensor : made) tensors.push_back(&tensor);
  if (recipe->pattern) append(*recipe, arguments);
  calls_.fetch_add(1, std::memory_order_relaxed);

  c10::SmallVector<at::Tensor, 3> returns;
  for (const auto& position : recipe->returns) {
    returns.push_back(position ? *tensors[*position] : at::Tensor());
  }
  torch::jit::drop(stack, roles_.size());
  for (at::Tensor& tensor : returns) stack.emplace_back(std::move(tensor));
}

void LoweredOp::append(const Recipe& recipe, Arguments& arguments) const {
  const graph::Template& pattern = *recipe.pattern;
  for (int64_t i = 0; i < recipe.random_keys; ++i) {
    arguments.scalars.push_back(random_key_scalar(
        arguments.generator != nullptr ? arguments.generator->toOptional<at::Generator>()
                                       : std::nullopt));
  }
  c10::SmallVector<graph::Place, 8> operands;
  for (size_t i : recipe.reads) {
    operands.push_back(place_of(*arguments.tensors[i], pattern.operands[operands.size()]));
  }
  std::forward_list<graph::Storage> constants;
  for (const graph::Held& constant : recipe.constants) {
    graph::Tape& tape = graph::Runtime::get().tape();
    const graph::Geometry& view = pattern.operands[operands.size()];
    operands.push_back({&constants.emplace_front(view.extent, tape), 0});
    tape.write(operands.back(), view, constant.get());
  }
  c10::SmallVector<graph::Place, 4> results;
  for (size_t i : recipe.writes) {
    results.push_back(place_of(*arguments.tensors[i], pattern.results[results.size()]));
  }
  record_node(recipe.pattern, operands, arguments.scalars, results);
}

void LoweredOp::record_each(torch::jit::Stack& stack) {
  const torch::jit::Stack given = torch::jit::pop(stack, roles_.size());
  const size_t count = given[0].toListRef().size();
  for (const c10::IValue& value : given) {
    const size_t length = value.isList() ? value.toListRef().size() : 0;
    TORCH_CHECK(length == count || length == 0, op_.operator_name(), ": expected lists of ", count,
                " tensors, got one of ", length);
  }
  torch::jit::Stack single = given;
  for (c10::IValue& value : single) {
    if (value.isList() && !value.toListRef().empty()) value = c10::List<at::Tensor>({at::Tensor()});
  }
  const ForeachScope scope;
  for (size_t i = 0; i < count; ++i) {
    for (size_t position = 0; position < given.size(); ++position) {
      if (!given[position].isList() || given[position].toListRef().empty()) continue;
      single[position].toList().set(0, given[position].toListRef()[i]);
    }
    stack.insert(stack.end(), single.begin(), single.end());
    record(stack);
    const at::Tensor& updated = given[0].toListRef()[i].toTensor();
    if (!updated.is_inference()) updated.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace torch_pjrt::device
