#include "ops/common.h"

#include "ops/kernel_names.h"

namespace torch_pjrt::ops {
namespace {

// A number is not rounded to a half type on its way to float32, as on the CPU.
Op promoted_to(Call& call, Name name, DType dtype) {
  const auto* operand = std::get_if<Operand>(&call.at(name).value);
  const bool is_number = operand == nullptr || operand->is_scalar;
  const Op x =
      convert(is_number ? call.tensor(name) : call.tensor(name, dtype), math_type_of(dtype));
  return is_number && is_float(dtype) ? opaque(x) : x;
}

// Below this a call costs more than it saves, and keeps XLA from fusing.
constexpr int64_t kSmallestTunedReduction = int64_t{1} << 14;

Op tuned_or(Op (*plain)(Op, const Dims&), const char* kernel, Op x, const Dims& axes) {
  if (!x.builder().host_kernels || x.dtype() != DType::kF32 ||
      x.numel() < kSmallestTunedReduction || product(pick(x.dims(), axes)) < 16) {
    return plain(x, axes);
  }
  Type kept = x.type();
  for (int64_t axis : axes) kept.dims[axis] = 1;
  return reshape(hlo::custom_call({x}, {kernel, axes, {kept}})[0],
                 pick(x.dims(), other_axes(x.rank(), axes)));
}

}  // namespace

Op promoted(Call& call, Name name) { return promoted_to(call, name, call.common); }

Op promoted_to_float(Call& call, Name name) { return promoted_to(call, name, call.floating); }

Op scaled(Call& call, Name alpha, Op x) {
  if (!call.has(alpha) || call.tensor(alpha).known_integer() == 1) return x;
  return call.tensor(alpha, x.dtype()) * x;
}

Op sigmoid(Op x) { return 1 / (1 + exp(-x)); }

Op sum_of(Op x, const Dims& axes) { return tuned_or(hlo::reduce_sum, kSumKernel, x, axes); }

Op max_of(Op x, const Dims& axes) { return tuned_or(hlo::reduce_max, kMaximumKernel, x, axes); }

Op mean_of(Op x, const Dims& axes) {
  return sum_of(x, axes) / opaque(x.builder().integer(product(pick(x.dims(), axes)), x.dtype()));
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
