#include "ops/common.h"

namespace torch_pjrt::ops {
namespace {

// A number is not rounded to a half type on its way to float32, as on the CPU.
Op promoted_to(Call& call, Name name, DType dtype) {
  const auto* operand = std::get_if<Operand>(&call.at(name).value);
  const bool is_number = operand == nullptr || operand->is_scalar;
  return convert(is_number ? call.tensor(name) : call.tensor(name, dtype), math_type_of(dtype));
}

}  // namespace

Op promoted(Call& call, Name name) { return promoted_to(call, name, call.common); }

Op promoted_to_float(Call& call, Name name) { return promoted_to(call, name, call.floating); }

Op scaled(Call& call, Name alpha, Op x) {
  if (!call.has(alpha) || call.tensor(alpha).known_integer() == 1) return x;
  return call.tensor(alpha, x.dtype()) * x;
}

Op sigmoid(Op x) { return 1 / (1 + exp(-x)); }

Op reduce_mean(Op x, const Dims& axes) {
  return reduce_sum(x, axes) / static_cast<double>(product(pick(x.dims(), axes)));
}

Op at_least_1d(Op x) { return x.rank() == 0 ? flatten(x) : x; }

Op along(Op vector, int64_t axis, int64_t rank) {
  return keep_axes(vector, other_axes(rank, {axis}));
}

Op positions(hlo::Builder& builder, const Dims& dims, int64_t axis, DType dtype) {
  return hlo::iota(builder, {dtype, dims}, axis);
}

Op coordinates(const Ops& indices) {
  Ops columns;
  for (Op index : indices) columns.push_back(reshape(index, joined(index.dims(), {1})));
  return concatenate(columns, indices.at(0).rank());
}

Op coordinates_along(Op indices, int64_t axis) {
  Ops all;
  for (int64_t i = 0; i < indices.rank(); ++i) {
    all.push_back(i == axis ? indices : positions(indices.builder(), indices.dims(), i));
  }
  return coordinates(all);
}

}  // namespace torch_pjrt::ops
