#include "device/lowered_op.h"

#include <ATen/native/Resize.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "device/fallback.h"
#include "device/generator.h"
#include "device/tensor.h"
#include "device/transfer.h"
#include "graph/capture.h"
#include "graph/runtime.h"

namespace torch_pjrt::device {
namespace {

void upload_host_indices(c10::IValue& indices) {
  indices = map_tensors(indices, [](const at::Tensor& index) {
    return index.is_cpu() && index.dim() != 0 ? to_device(index) : index;
  });
}

bool has_unusual_scalar(const Recipe& recipe, const Arguments& arguments) {
  return std::ranges::any_of(arguments.scalars, [&](const graph::Scalar& scalar) {
    const double value = scalar.dtype == DType::kF64 ? std::bit_cast<double>(scalar.bits)
                                                     : static_cast<double>(scalar.bits);
    // Every float type has the infinities and NaN.
    if (!std::isfinite(value) && recipe.lowest_scalar == -recipe.highest_scalar) return false;
    return !(value >= recipe.lowest_scalar && value <= recipe.highest_scalar);
  });
}

bool has_overlap(const Recipe& recipe, const Arguments& arguments) {
  for (size_t written : recipe.writes) {
    if (written >= arguments.tensors.size()) continue;
    for (size_t read : recipe.reads) {
      if (has_partial_overlap(*arguments.tensors[written], *arguments.tensors[read])) return true;
    }
  }
  return false;
}

void cut_after_backward() {
  static std::atomic<int> last_task = -1;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task < 0 || last_task.exchange(task) == task) return;
  torch::autograd::Engine::get_default_engine().queue_callback([] { graph::Runtime::get().cut(); });
}

}  // namespace

void record_node(const graph::TemplatePtr& pattern, std::span<const graph::Place> operands,
                 std::span<const graph::Scalar> scalars, std::span<const graph::Place> results) {
  graph::Runtime& runtime = graph::Runtime::get();
  const graph::Length length = runtime.tape().record(pattern, operands, scalars, results);
  if (length == graph::Length::kShort || graph::Capture::current() != nullptr) return;
  if (length == graph::Length::kLong) cut_after_backward();
  if (length == graph::Length::kCutNow) runtime.cut();
}

LoweredOp::LoweredOp(c10::OperatorHandle op, const ops::Lowering& lowering)
    : op_(std::move(op)),
      lowering_(lowering),
      roles_(roles_of(op_.schema(), lowering.traits)),
      calls_(graph::counter("xla::" + op_.operator_name().name.substr(sizeof("aten::") - 1))) {}

void LoweredOp::record(torch::jit::Stack& stack) {
  graph::Runtime::get();  // A forked child must raise before a probe hangs it in OpenMP.
  const size_t first = stack.size() - roles_.size();
  for (size_t i = 0; i < roles_.size(); ++i) {
    if (roles_[i] == Role::kIndices) upload_host_indices(stack[first + i]);
  }
  const c10::ArrayRef<c10::IValue> values = torch::jit::last(stack, roles_.size());
  thread_local Words signature;
  Arguments arguments(op_, roles_, values, signature);
  const std::shared_ptr<const Recipe> recipe = recipes_.find_or_make(signature, [&] {
    return std::make_shared<const Recipe>(make_recipe(op_, lowering_, roles_, values, arguments));
  });
  if (recipe->runs_on_cpu) {
    fall_back(op_, &stack);
    return;
  }
  if (has_unusual_scalar(*recipe, arguments)) probe(op_, values, lowering_.traits);
  if (has_overlap(*recipe, arguments)) probe_overlap(op_, values);
  if (arguments.generator != nullptr) {
    arguments.scalars.push_back(
        random_key_scalar(arguments.generator->toOptional<at::Generator>()));
  }

  auto& tensors = arguments.tensors;
  for (const auto& [position, geometry] : recipe->resizes) {
    at::native::resize_output_check(*tensors[position], geometry.sizes);
    set_geometry(*tensors[position], geometry.sizes, geometry.strides);
  }
  c10::SmallVector<at::Tensor, 3> made;
  for (const graph::Geometry& geometry : recipe->new_tensors) made.push_back(new_tensor(geometry));
  for (const at::Tensor& tensor : made) tensors.push_back(&tensor);

  if (const graph::TemplatePtr& pattern = recipe->pattern) {
    c10::SmallVector<graph::Place, 8> operands;
    for (size_t i : recipe->reads) {
      operands.push_back(place_of(*tensors[i], pattern->operands[operands.size()]));
    }
    c10::SmallVector<graph::Place, 4> results;
    for (size_t i : recipe->writes) {
      results.push_back(place_of(*tensors[i], pattern->results[results.size()]));
    }
    record_node(pattern, operands, arguments.scalars, results);
  }
  calls_.fetch_add(1, std::memory_order_relaxed);

  c10::SmallVector<at::Tensor, 3> returns;
  for (const auto& position : recipe->returns) {
    returns.push_back(position ? *tensors[*position] : at::Tensor());
  }
  torch::jit::drop(stack, roles_.size());
  for (at::Tensor& tensor : returns) stack.emplace_back(std::move(tensor));
}

}  // namespace torch_pjrt::device
