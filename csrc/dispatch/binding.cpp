#include "dispatch/binding.h"

#include "dispatch/cpu_run.h"

namespace torch_pjrt::dispatch {
namespace {

using interpret::BoundOp;

class Binder {
 public:
  explicit Binder(BoundOp& bound) : bound_(bound) {}

  c10::IValue bind(const c10::IValue& value, Role role, size_t argument,
                   std::optional<size_t> item = std::nullopt) {
    if (role == Role::kGenerator) return {};
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const c10::IValue& each : value.toListRef())
        list.push_back(bind(each, role, argument, list.size()));
      return list;
    }
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& given = value.toTensor();
      if (given.is_xla()) {
        bound_.holes.push_back({argument, item, BoundOp::Hole::kTensor, bound_.argument_tensors++});
      } else {
        const bool is_wrapped = given.unsafeGetTensorImpl()->is_wrapped_number();
        add_number({argument, item,
                    is_wrapped ? BoundOp::Hole::kWrappedNumber : BoundOp::Hole::kHostTensor, 0,
                    given.scalar_type()});
      }
      return {};
    }
    if (!value.isScalar() || (role != Role::kDynamic && !value.isComplexDouble())) return value;
    add_number({argument, item, BoundOp::Hole::kNumber, 0, value.toScalar().type()});
    return {};
  }

 private:
  void add_number(BoundOp::Hole hole) {
    hole.index = scalars_;
    scalars_ += c10::isComplexType(hole.dtype) ? 2 : 1;
    bound_.holes.push_back(hole);
  }

  BoundOp& bound_;
  size_t scalars_ = 0;
};

}  // namespace

BoundOp bind_arguments(const c10::OperatorHandle& op, const std::vector<Role>& roles,
                       c10::ArrayRef<c10::IValue> values) {
  BoundOp bound{.op = op,
                .own_kernel = interpret::own_kernel_of(op),
                .needs_own_kernel = std::ranges::count(roles, Role::kGenerator) != 0,
                .is_pointwise = op.hasTag(at::Tag::pointwise)};
  Binder binder(bound);
  for (size_t i = 0; i < values.size(); ++i)
    bound.arguments.push_back(binder.bind(values[i], roles[i], i));
  return bound;
}

}  // namespace torch_pjrt::dispatch
