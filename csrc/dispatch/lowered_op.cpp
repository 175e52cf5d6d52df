#include "dispatch/lowered_op.h"

#include <ATen/native/IndexingUtils.h>
#include <ATen/native/Resize.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <forward_list>

#include "dispatch/decomposition.h"
#include "dispatch/fallback.h"
#include "dispatch/precision.h"
#include "dispatch/sequences.h"
#include "runtime/runtime.h"
#include "tensor/errors.h"
#include "tensor/float8.h"
#include "tensor/generator.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"
#include "tensor/transfer.h"
#include "trace/capture.h"

namespace torch_pjrt::dispatch {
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
    return index.is_cpu() && index.dim() != 0 ? tensor::to_device(index) : index;
  });
}

// The CPU is asked about a scalar outside the dtype's range, once for each order of magnitude.
void check_scalars(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                   const ops::Traits* traits, const CallPlan& plan, const Arguments& arguments) {
  if (traits != nullptr && traits->are_usual) {
    std::vector<double> numbers;
    for (const ir::Scalar& scalar : arguments.scalars) numbers.push_back(scalar.as<double>());
    if (!traits->are_usual(numbers)) probe(op, values, traits);
  }
  CacheKey unusual;
  for (int64_t i = 0; i < std::ssize(arguments.scalars); ++i) {
    const auto value = arguments.scalars[i].as<double>();
    // Every float type has the infinities and NaN.
    if (!std::isfinite(value) && plan.lowest_scalar == -plan.highest_scalar) continue;
    if (value >= plan.lowest_scalar && value <= plan.highest_scalar) continue;
    unusual.insert(unusual.end(), {i, std::bit_cast<int64_t>(value) >> 52});
  }
  if (unusual.empty()) return;
  plan.accepted_scalars->find_or_make(unusual, [&] {
    probe(op, values, traits);
    return true;
  });
}

// No signature shows how the operands overlap, so the CPU is asked whenever they do.
void check_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                   const ops::Traits* traits, const CallPlan& plan, const Arguments& arguments) {
  const auto storage_at = [&](size_t i) {
    return arguments.tensors[i]->unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  };
  bool writes_input = false;
  for (size_t written : plan.writes) {
    if (written >= arguments.tensors.size()) continue;
    for (size_t read = 0; read < arguments.tensors.size(); ++read) {
      const at::Tensor& target = *arguments.tensors[written];
      const at::Tensor& source = *arguments.tensors[read];
      if (read == written || storage_at(written) != storage_at(read)) continue;
      if (!plan.resizes.empty() || has_partial_overlap(target, source)) {
        probe_overlap(op, values, traits, !plan.resizes.empty());
        return;
      }
      writes_input = writes_input || target.storage_offset() == source.storage_offset();
    }
  }
  if (!writes_input || *plan.may_write_input) return;
  probe_overlap(op, values, traits, false);
  *plan.may_write_input = true;
}

void cut_after_backward() {
  thread_local int last_task = -1;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task < 0 || std::exchange(last_task, task) == task) return;
  torch::autograd::Engine::get_default_engine().queue_callback(
      [&runtime = runtime::Runtime::get()] { tensor::with_torch_errors([&] { runtime.cut(); }); });
}

}  // namespace

void record_node(const ir::PrimitivePtr& primitive, std::span<const trace::Place> operands,
                 std::span<const ir::Scalar> scalars, std::span<const trace::Place> results) {
  runtime::Runtime& runtime = runtime::Runtime::get();
  const trace::Length length = runtime.tape().record(primitive, operands, scalars, results);
  if (length == trace::Length::kShort || trace::Capture::current() != nullptr) return;
  if (length == trace::Length::kLong) cut_after_backward();
  if (length == trace::Length::kCutNow) tensor::with_torch_errors([&] { runtime.cut(); });
}

LoweredOp::LoweredOp(c10::OperatorHandle op, const ops::Lowering* lowering,
                     std::optional<c10::OperatorHandle> out_form)
    : op_(std::move(op)),
      out_form_(std::move(out_form)),
      lowering_(lowering),
      traits_(lowering != nullptr ? lowering->traits : ops::Traits{}),
      is_convolution_(op_.operator_name().name.find("convolution") != std::string::npos),
      roles_(roles_of(op_.schema(), traits_)),
      calls_(counter("xla::" +
                     op_.operator_name().name.substr(op_.operator_name().name.rfind(':') + 1))) {}

void LoweredOp::record(torch::jit::Stack& stack) {
  // In a forked child this raises, before a probe hangs it in OpenMP.
  const DeviceScope scope = runtime::Runtime::device_count() == 1
                                ? DeviceScope(0)
                                : tensor::on_device_of(op_, torch::jit::last(stack, roles_.size()));
  if (roles_.size() > 1 && roles_[1] == Role::kIndices) {
    prepare_indices(std::span(stack).last(roles_.size()));
  }
  if (tensor::GrowingSequence::exists() && run_if_bookkeeping(op_, stack)) return;
  const c10::ArrayRef<c10::IValue> values = torch::jit::last(stack, roles_.size());
  thread_local CacheKey signature;
  Arguments arguments(op_, roles_, values, signature);
  if (traits_.contracts || lowering_ == nullptr) {
    arguments.precision = precision_for(is_convolution_);
    signature.push_back(static_cast<int64_t>(arguments.precision));
  }
  if (lowering_ == nullptr) {  // A decomposition computes with its numbers, and branches on them.
    signature.push_back(current_device);  // And its constants are on one device.
    for (const ir::Scalar& scalar : arguments.scalars) signature.push_back(scalar.bits);
    arguments.scalars.clear();
  }
  const std::shared_ptr<const CallPlan> plan = plans_.find_or_make(signature, [&] {
    if (std::ranges::any_of(arguments.tensors,
                            [](const at::Tensor* each) { return tensor::is_float8(*each); }))
      return std::make_shared<const CallPlan>(CallPlan{.runs_on_cpu = true});
    return std::make_shared<const CallPlan>(
        lowering_ != nullptr ? plan_lowering(op_, out_form_, *lowering_, roles_, values, arguments)
                             : plan_decomposition(op_, values));
  });
  if (plan->runs_on_cpu) {
    fall_back(op_, &stack);
    return;
  }
  const ops::Traits* traits = lowering_ != nullptr ? &traits_ : nullptr;
  check_scalars(op_, values, traits, *plan, arguments);
  check_overlap(op_, values, traits, *plan, arguments);

  auto& tensors = arguments.tensors;
  for (const auto& [position, geometry] : plan->resizes) {
    at::native::resize_output_check(*tensors[position], geometry.sizes);
    tensor::set_geometry(*tensors[position], geometry.sizes, geometry.strides);
  }
  c10::SmallVector<at::Tensor, 3> made;
  for (const ir::Geometry& geometry : plan->new_tensors)
    made.push_back(tensor::new_tensor(geometry));
  for (const at::Tensor& tensor : made) tensors.push_back(&tensor);
  if (plan->primitive) append(*plan, arguments);
  calls_.fetch_add(1, std::memory_order_relaxed);

  c10::SmallVector<at::Tensor, 3> returns;
  for (const auto& position : plan->returns) {
    returns.push_back(position ? *tensors[*position] : at::Tensor());
  }
  torch::jit::drop(stack, roles_.size());
  for (at::Tensor& tensor : returns) stack.emplace_back(std::move(tensor));
}

void LoweredOp::append(const CallPlan& plan, Arguments& arguments) const {
  const ir::Primitive& primitive = *plan.primitive;
  for (int64_t i = 0; i < plan.random_keys; ++i) {
    arguments.scalars.push_back(tensor::random_key_scalar(
        arguments.generator != nullptr ? arguments.generator->toOptional<at::Generator>()
                                       : std::nullopt));
  }
  c10::SmallVector<trace::Place, 8> operands;
  for (size_t i : plan.reads) {
    operands.push_back(
        tensor::place_of(*arguments.tensors[i], primitive.operands[operands.size()]));
  }
  std::forward_list<trace::Storage> constants;
  for (const trace::Held& constant : plan.constants) {
    trace::Tape& tape = runtime::Runtime::get().tape();
    const ir::Geometry& view = primitive.operands[operands.size()];
    operands.push_back({&constants.emplace_front(view.extent, tape), 0});
    tape.write(operands.back(), view, constant.get());
  }
  c10::SmallVector<trace::Place, 4> results;
  for (size_t i : plan.writes) {
    results.push_back(tensor::place_of(*arguments.tensors[i], primitive.results[results.size()]));
  }
  record_node(plan.primitive, operands, arguments.scalars, results);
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

}  // namespace torch_pjrt::dispatch
