#include "dispatch/arguments.h"

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "dispatch/cpu_run.h"
#include "tensor/tensor.h"

namespace torch_pjrt::dispatch {
namespace {

// Each argument's words start with one of these.
enum Tag : int8_t { kNone = -8, kTensor, kHostTensor, kDynamic, kInteger, kReal, kList, kText };

constexpr uint32_t kScalarsPerFamily = 8;
thread_local uint32_t foreach_family = 0;

at::Scalar value_of(const at::Tensor& host) {
  if (host.scalar_type() == at::kDouble && !host.is_neg()) return *host.const_data_ptr<double>();
  if (host.scalar_type() == at::kFloat && !host.is_neg()) return *host.const_data_ptr<float>();
  return host.item();
}

class Describer {
 public:
  ops::Argument describe(const c10::Argument& argument, Role role, const c10::IValue& value) {
    static constexpr std::array kPromotedScalars = {"self", "other", "exponent", "min", "max"};
    if (value.isScalar() && std::ranges::count(kPromotedScalars, argument.name()) != 0) {
      promoted_.push_back(value);
    }
    ops::Argument out{.name = argument.name()};
    if (value.isTensor()) {
      if (const auto operand = tensor(value, !argument.is_out() && argument.name() != "sorter"))
        out.value = *operand;
    } else if (is_list_of_tensors(value)) {
      ops::Operands list;
      for (const c10::IValue& item : value.toListRef()) list.push_back(tensor(item, true));
      out.value = list;
    } else if (value.isScalar() && role == Role::kDynamic) {
      out.value = scalar(value.toScalar().type());
    } else if (value.isInt() || value.isBool()) {
      out.value = value.toScalar().toLong();
    } else if (value.isDouble()) {
      out.value = value.toDouble();
    } else if (value.isIntList()) {
      out.value = value.toIntVector();
    } else if (value.isString()) {
      out.value = value.toStringRef();
    } else if (value.isComplexDouble()) {
      throw ops::Unsupported("a complex constant");
    }
    return out;
  }

  // PyTorch refuses to promote the wide unsigned types. An op that accepts them beside others
  // only moves data, and has no use for the answer.
  c10::ScalarType promoted() const {
    at::native::ResultTypeState state;
    try {
      for (const c10::IValue& value : promoted_) {
        state = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), state)
                                 : at::native::update_result_type_state(value.toScalar(), state);
      }
      return promoted_.empty() ? at::kLong : at::native::result_type(state);
    } catch (const c10::Error&) {
      return at::kLong;
    }
  }

 private:
  std::optional<ops::Operand> tensor(const c10::IValue& value, bool promotes) {
    if (value.isNone() || !value.toTensor().defined()) return std::nullopt;
    const at::Tensor& given = value.toTensor();
    if (promotes) promoted_.emplace_back(given);
    if (!given.is_xla()) return scalar(given.scalar_type());
    Dims repeated = range(0, given.dim());
    std::erase_if(repeated, [&](int64_t i) { return given.stride(i) != 0 || given.size(i) < 2; });
    return ops::Operand{
        .type = tensor::geometry_of(given).type(),
        .index = tensors_++,
        .conjugated = given.is_conj(),
        .negated = given.is_neg(),
        .contiguous = given.is_contiguous(),
        .column_major = given.dim() > 1 && given.stride(-2) == 1 && given.stride(-1) > 1,
        .repeated_axes = repeated};
  }

  ops::Operand scalar(c10::ScalarType type) {
    const size_t index = scalars_;
    scalars_ += c10::isComplexType(type) ? 2 : 1;
    return {.type = {tensor::to_dtype(type), {}}, .is_scalar = true, .index = index};
  }

  size_t tensors_ = 0;
  size_t scalars_ = 0;
  std::vector<c10::IValue> promoted_;
};

}  // namespace

std::vector<Role> roles_of(const c10::FunctionSchema& schema, const ops::Traits& traits) {
  std::vector<Role> roles;
  for (const c10::Argument& argument : schema.arguments()) {
    const c10::Type& type = *argument.type();
    const bool is_scalar = c10::NumberType::get()->isSubtypeOf(type);
    if (takes_generator(argument)) {
      roles.push_back(Role::kGenerator);
    } else if (type == *c10::ListType::ofOptionalTensors()) {
      roles.push_back(Role::kIndices);
    } else if (is_scalar ? std::ranges::count(traits.static_scalars, argument.name()) == 0
                         : std::ranges::count(traits.dynamic_floats, argument.name()) != 0) {
      roles.push_back(Role::kDynamic);
    } else {
      roles.push_back(Role::kStatic);
    }
  }
  return roles;
}

Arguments::Arguments(const c10::OperatorHandle& op, const std::vector<Role>& roles,
                     c10::ArrayRef<c10::IValue> values, CacheKey& signature)
    : op_(op), roles_(roles), signature_(signature) {
  signature_.assign(1, static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  for (size_t position = 0; position < values.size(); ++position) {
    if (roles[position] == Role::kGenerator) {
      generator = &values[position];
    } else {
      add(values[position], position);
    }
  }
}

void Arguments::add(const c10::IValue& value, size_t position) {
  if (value.isTensor()) {
    add_tensor(value.toTensor(), position);
  } else if (value.isNone()) {
    signature_.push_back(kNone);
  } else if (value.isScalar() && (roles_[position] == Role::kDynamic || value.isComplexDouble())) {
    const at::Scalar number = value.toScalar();
    signature_.insert(signature_.end(), {kDynamic, static_cast<int64_t>(number.type())});
    add_scalar(number);
  } else if (value.isInt() || value.isBool()) {
    signature_.insert(signature_.end(), {kInteger, value.toScalar().toLong()});
  } else if (value.isDouble()) {
    signature_.insert(signature_.end(), {kReal, std::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isList()) {
    signature_.insert(signature_.end(), {kList, std::ssize(value.toListRef())});
    for (const c10::IValue& item : value.toListRef()) add(item, position);
  } else {
    TORCH_CHECK(value.isString(), op_.operator_name(), ": the xla device cannot record a ",
                value.tagKind(), " as argument '", op_.schema().arguments()[position].name(), "'");
    signature_.push_back(kText);
    append_list(signature_, value.toStringRef());
  }
}

void Arguments::add_tensor(const at::Tensor& tensor, size_t position) {
  if (!tensor.defined()) {
    signature_.push_back(kNone);
  } else if (tensor.is_xla()) {
    signature_.push_back(kTensor);
    tensor::append_geometry(signature_, tensor);
    tensors.push_back(&tensor);
  } else {
    check_host_operand(op_, op_.schema().arguments()[position], tensor);
    signature_.insert(signature_.end(), {kHostTensor, static_cast<int64_t>(tensor.scalar_type()),
                                         tensor.unsafeGetTensorImpl()->is_wrapped_number()});
    add_scalar(value_of(tensor));
  }
}

void Arguments::add_scalar(const at::Scalar& number) {
  if (number.isComplex()) {
    add_scalar(number.toComplexDouble().real());
    add_scalar(number.toComplexDouble().imag());
    return;
  }
  ir::Scalar scalar = dynamic_scalar(number);
  if (foreach_family != 0) {
    scalar.varies = true;
    scalar.family = foreach_family + scalars.size() % kScalarsPerFamily;
  }
  scalars.push_back(scalar);
}

ir::Scalar dynamic_scalar(const at::Scalar& real) {
  if (real.isFloatingPoint()) return {std::bit_cast<int64_t>(real.toDouble()), DType::kF64};
  return {real.type() == at::kUInt64 ? static_cast<int64_t>(real.toUInt64()) : real.toLong()};
}

ops::Signature describe(const c10::OperatorHandle& op, const std::vector<Role>& roles,
                        c10::ArrayRef<c10::IValue> values) {
  ops::Signature signature{.op = op.operator_name().name};
  Describer describer;
  for (size_t i = 0; i < values.size(); ++i) {
    signature.arguments.push_back(
        describer.describe(op.schema().arguments()[i], roles[i], values[i]));
    signature.outs += op.schema().arguments()[i].is_out() ? 1 : 0;
  }
  // A TypeError would be lost in Python's operators, which take it for "try the other operand".
  TORCH_CHECK_NOT_IMPLEMENTED(describer.promoted() != at::kComplexHalf, op.operator_name(),
                              ": the operands promote to complex32, which the xla device lacks");
  signature.common = tensor::to_dtype(describer.promoted());
  signature.floating = is_inexact(signature.common)
                           ? signature.common
                           : tensor::to_dtype(c10::get_default_dtype_as_scalartype());
  return signature;
}

ForeachScope::ForeachScope() : outer_(foreach_family) {
  static std::atomic<uint32_t> last_family = 0;
  foreach_family = last_family += kScalarsPerFamily;
}

ForeachScope::~ForeachScope() { foreach_family = outer_; }

}  // namespace torch_pjrt::dispatch
