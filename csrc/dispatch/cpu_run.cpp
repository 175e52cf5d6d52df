#include "dispatch/cpu_run.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include "tensor/tensor.h"

namespace torch_pjrt::dispatch {

bool is_list_of_tensors(const c10::IValue& value) {
  if (value.isTensorList() || value.isOptionalTensorList()) return true;
  return value.isList() &&
         value.toList().elementType()->isSubtypeOf(*c10::OptionalType::ofTensor());
}

c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!is_list_of_tensors(value)) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool takes_generator(const c10::Argument& argument) {
  return c10::GeneratorType::get()->isSubtypeOf(*argument.type());
}

CpuRun::CpuRun(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
               StandIn stand_in, const std::optional<at::Generator>& generator) {
  const PlainDispatch plain;
  for (const c10::IValue& value : arguments) {
    const c10::Argument& argument = op.schema().arguments()[stack_.size()];
    if (takes_generator(argument)) {
      stack_.emplace_back(generator);
    } else if (value.isDevice() && value.toDevice().is_xla()) {
      stack_.emplace_back(c10::Device(at::kCPU));
    } else {
      stack_.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
        if (!tensor.is_xla()) return tensor;
        pairs_.push_back({tensor, stand_in(tensor, argument), &argument});
        return pairs_.back().stand_in;
      }));
    }
  }
  op.callBoxed(stack_);
}

std::optional<size_t> CpuRun::position_of(const at::Tensor& returned) const {
  for (size_t i = 0; i < pairs_.size(); ++i) {
    if (is_written(*pairs_[i].argument) && pairs_[i].stand_in.is_same(returned)) return i;
  }
  return std::nullopt;
}

bool has_partial_overlap(const at::Tensor& written, const at::Tensor& other) {
  return at::get_overlap_status(written, other) == at::MemOverlapStatus::Partial;
}

at::Tensor AliasedStandIns::operator()(const at::Tensor& tensor,
                                       const c10::Argument& /*argument*/) {
  at::Tensor& view = views_[tensor.unsafeGetTensorImpl()];
  if (view.defined()) return view;
  at::Tensor& bytes = copies_[tensor.storage().unsafeGetStorageImpl()];
  if (!bytes.defined()) {
    const Type whole{DType::kU8, {static_cast<int64_t>(tensor.storage().nbytes())}};
    bytes = copy_(tensor::tensor_over(tensor.storage(), ir::Geometry::contiguous(whole)));
  }
  view = at::empty({0}, tensor.options().device(at::kCPU));
  view.set_(bytes.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void check_host_operand(const c10::OperatorHandle& op, const c10::Argument& argument,
                        const at::Tensor& tensor) {
  const bool is_index = argument.type()->isSubtypeOf(*c10::ListType::ofOptionalTensors());
  TORCH_CHECK(tensor.is_cpu() && (tensor.dim() == 0 || is_index) && !is_written(argument),
              "Expected all tensors to be on the same device, but found at least two "
              "devices, ",
              tensor::xla_device(), " and ", tensor.device(), "! (argument '", argument.name(),
              "' of ", op.operator_name(), ")");
}

}  // namespace torch_pjrt::dispatch
