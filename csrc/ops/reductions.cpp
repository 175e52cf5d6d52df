// Sums, extremes, norms and scans.
#include <algorithm>
#include <cmath>

#include "ops/common.h"
#include "ops/moments.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

using Reduce = std::function<Op(Op, const Dims&)>;

// The operand is converted to the result's dtype first, as the `dtype` argument asks.
Op accumulated(Call& call) {
  const DType dtype = call.result().dtype;
  return convert(call.tensor("self", dtype), math_type_of(dtype));
}

Lower reduction(const Reduce& function) {
  return [function](Call& call) {
    const Op x = accumulated(call);
    return function(x, call.axes("dim", x.rank()));
  };
}

Op reduce_product(Op x, const Dims& axes) {
  return hlo::reduce(x, x.builder().real(1, x.dtype()), axes, std::multiplies<>());
}

// Unlike other reductions, these take an empty list of dimensions to mean none.
Lower logical_reduction(const Reduce& function) {
  return [function](Call& call) {
    const Op x = call.tensor("self", DType::kBool);
    const bool none = call.has("dim") && call.integers("dim").empty();
    return none ? x : function(x, call.axes("dim", x.rank()));
  };
}

// The extreme and its first position. NaN counts as more extreme than any number.
Results extreme_with_index(Call& call, bool largest) {
  const Op x = call.has("dim") ? at_least_1d(call.widened("self")) : flatten(call.widened("self"));
  const int64_t axis = call.has("dim") ? call.axis("dim", x.rank()) : 0;
  hlo::Builder& builder = call.builder();
  const Op start = largest ? lowest(builder, x.dtype()) : highest(builder, x.dtype());
  const Ops best = hlo::reduce(
      {x, positions(builder, x.dims(), axis)}, {start, highest(builder, DType::kI64)}, {axis},
      [largest](const Ops& pair) {
        const Op a = pair[0];
        const Op b = pair[2];
        const Op tie = eq(a, b) | (is_nan(a) & is_nan(b));
        const Op first = select(tie, pair[1] < pair[3], (largest ? a > b : a < b) | is_nan(a));
        return Ops{select(first, a, b), select(first, pair[1], pair[3])};
      });
  return {best[0], best[1]};
}

Moments moments(Call& call) {
  const Op x = call.widened("self");
  const double correction = call.has("correction") ? call.number("correction") : 1;
  return moments_of(x, call.axes("dim", x.rank()), correction, Extremes::kRescaled);
}

Results std_mean(Call& call) {
  const Moments both = moments(call);
  return {both.deviation, both.mean};
}

Results var_mean(Call& call) {
  const Moments both = moments(call);
  return {both.variance, both.mean};
}

Op vector_norm(Call& call) {
  Op x = call.widened("self");
  x = convert(is_complex(x.dtype()) ? abs(x) : x, math_type_of(call.result().dtype));
  return norm_of(x, call.axes("dim", x.rank()), call.has(1) ? call.number(1) : 2);
}

Lower running(Op (*function)(Op, int64_t)) {
  return [=](Call& call) {
    const Op x = at_least_1d(accumulated(call));
    return function(x, call.axis("dim", x.rank()));
  };
}

Op log_add_exp(Op a, Op b) {
  return select(eq(a, b), a + std::log(2.0), maximum(a, b) + log1p(exp(-abs(a - b))));
}

// An infinite maximum is not taken off, which would make NaN of it.
Op log_sum_exp(Op x, const Dims& axes) {
  const Op largest = max_of(is_complex(x.dtype()) ? real(x) : x, axes);
  const Op shift = convert(select(eq(abs(largest), HUGE_VAL), 0, largest), x.dtype());
  return log(sum_of(exp(x - keep_axes(shift, axes)), axes)) + shift;
}

// In float64, as on the CPU, since the gradient exponentiates any error.
Op log_running_sum(Call& call) {
  const Op x = at_least_1d(in_float64(call.tensor("self")));
  return scan(x, lowest(call.builder(), x.dtype()), call.axis("dim", x.rank()), log_add_exp);
}

// Of equal extremes the last is reported, and NaN is more extreme than any number.
template <bool kLargest>
Results running_extreme(Call& call) {
  const Op x = at_least_1d(call.widened("self"));
  const int64_t axis = call.axis("dim", x.rank());
  hlo::Builder& builder = call.builder();
  const Op values = kLargest ? scan(x, lowest(builder, x.dtype()), axis, hlo::maximum)
                             : scan(x, highest(builder, x.dtype()), axis, hlo::minimum);
  const Op records = select(eq(x, values) | is_nan(x), positions(builder, x.dims(), axis), 0);
  call.mutate("values", values);
  call.mutate("indices", scan(records, builder.integer(0), axis, hlo::maximum));
  return Ops{};
}

}  // namespace

void add_reductions(Table& table) {
  const Traits complex{.complex = true};
  const Traits corrected{.complex = true, .static_scalars = {"correction"}};
  table.add("sum sum.dim_IntList", reduction(sum_of), complex);
  table.add("mean mean.dim", reduction(mean_of), complex);
  table.add("prod prod.dim_int", reduction(reduce_product), complex);
  table.add("logsumexp", reduction(log_sum_exp), complex);
  table.add("max amax", reduction(max_of));
  table.add("min amin", reduction(hlo::reduce_min));
  table.add("any any.dim any.dims", logical_reduction(max_of), complex);
  table.add("all all.dim all.dims", logical_reduction(hlo::reduce_min), complex);
  table.add("max.dim", [](Call& call) { return extreme_with_index(call, true); });
  table.add("min.dim", [](Call& call) { return extreme_with_index(call, false); });
  table.add("argmax", [](Call& call) { return extreme_with_index(call, true).values[1]; });
  table.add("argmin", [](Call& call) { return extreme_with_index(call, false).values[1]; });
  table.add("var.correction", [](Call& call) { return moments(call).variance; }, corrected);
  table.add("std.correction", [](Call& call) { return moments(call).deviation; }, corrected);
  table.add("std_mean.correction", std_mean, corrected);
  table.add("var_mean.correction", var_mean, corrected);
  table.add("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", vector_norm,
            {.complex = true, .static_scalars = {"ord", "p"}});
  table.add("cumsum", running(running_sum), complex);
  table.add("cumprod", running(running_product), complex);
  table.add("_logcumsumexp", log_running_sum);
  table.add("_cummax_helper", running_extreme<true>);
  table.add("_cummin_helper", running_extreme<false>);
}

}  // namespace torch_pjrt::ops
