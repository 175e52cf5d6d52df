// Activation functions, softmax, and their gradients.
#include <cmath>
#include <numbers>

#include "cpu/kernels.h"
#include "hlo/partitioning.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Op relu(Call& call) {
  const Op x = call.tensor("self");
  return select(x < 0, 0, x);
}

Op threshold(Call& call) {
  const Op x = promoted(call, "self");
  return select(x <= promoted(call, "threshold"), promoted(call, "value"), x);
}

Op threshold_backward(Call& call) {
  return select(promoted(call, "self") <= promoted(call, "threshold"), 0,
                promoted(call, "grad_output"));
}

// `slope_of` times one where the input is positive, and times the negative slope elsewhere.
Op leaky(Call& call, Name slope_of) {
  const Op x = promoted(call, slope_of);
  return select(promoted(call, "self") > 0, x, x * promoted(call, "negative_slope"));
}

Op hardtanh(Call& call) {
  const Op x = promoted(call, "self");
  const Op low = promoted(call, "min_val");
  return minimum(select(x < low, low, x), promoted(call, "max_val"));
}

Op hardtanh_backward(Call& call) {
  const Op x = promoted(call, "self");
  return select((x <= promoted(call, "min_val")) | (x >= promoted(call, "max_val")), 0,
                promoted(call, "grad_output"));
}

Op normal_cdf(Op x) { return 0.5 * (1 + unary("chlo.erf", x * (1 / std::numbers::sqrt2))); }

Op gelu_inner(Op x) { return kRootOfTwoOverPi * (x + kGeluCubic * x * x * x); }

Op gelu(Call& call) {
  const Op x = promoted(call, "self");
  return call.text("approximate") == "tanh" ? 0.5 * x * (1 + tanh(gelu_inner(x)))
                                            : x * normal_cdf(x);
}

Op gelu_backward(Call& call) {
  const Op grad = promoted(call, "grad_output");
  const Op x = promoted(call, "self");
  if (call.text("approximate") != "tanh") {
    return grad * (normal_cdf(x) + x * exp(-0.5 * x * x) * (kRootOfTwoOverPi / 2));
  }
  // XLA's tanh reaches 1 too early, and 1 - tanh^2 has few digits before that. So this goes by the
  // odds of the tail, which end where the CPU's tanh does reach 1.
  const double saturation = x.dtype() == DType::kF32 ? 9.011 : 19.06;
  const Op inner = gelu_inner(x);
  const Op odds = select(abs(inner) > saturation, 0, exp(-2 * abs(inner)));
  const Op bulk = 1 / (1 + odds);
  const Op inner_slope = kRootOfTwoOverPi * (1 + 3 * kGeluCubic * x * x);
  return grad * (select(inner > 0, bulk, odds * bulk) + 2 * odds * bulk * bulk * x * inner_slope);
}

Op silu(Call& call) {
  const Op x = promoted(call, "self");
  return x / (1 + exp(-x));
}

Op silu_backward(Call& call) {
  const Op x = promoted(call, "self");
  const Op s = sigmoid(x);
  return promoted(call, "grad_output") * s * (1 + x * (1 - s));
}

Op sigmoid_backward(Call& call) {
  const Op y = promoted(call, "output");
  return promoted(call, "grad_output") * conj(1 - y) * conj(y);
}

Op tanh_backward(Call& call) {
  const Op y = promoted(call, "output");
  return promoted(call, "grad_output") * conj(1 - y * y);
}

Op shrink_backward(Call& call) {
  return select(abs(promoted(call, "self")) <= promoted(call, "lambd"), 0, promoted(call, 0));
}

// The rows that softmax works on.
struct SoftmaxRows {
  SoftmaxRows(Call& call, Name name) : x(call.widened(name)), axes(call.axes("dim", x.rank())) {}
  Op sum(Op values) const { return keep_axes(sum_of(values, axes), axes); }
  Op shifted() const { return x - keep_axes(max_of(x, axes), axes); }

  // Absent if the rows do not suit it.
  Op by_kernel(const cpu::Kernel& kernel, const Ops& operands, bool is_logarithm) const {
    if (axes != Dims{x.rank() - 1} || x.rank() == 0 || x.dim(-1) < 8) return {};
    const Ops made = hlo::by_kernel_on_like_shards(operands, 1, axes, [&](const Ops& given) {
      Ops rows;
      for (Op each : given) rows.push_back(reshape(each, {each.numel() / x.dim(-1), x.dim(-1)}));
      return Ops{reshape(kernel.lower(rows, {is_logarithm}, {rows[0].type()})[0], given[0].dims())};
    });
    return made.empty() ? Op() : made[0];
  }

  Op x;
  Dims axes;
};

Op softmax(Call& call) {
  const SoftmaxRows rows(call, "self");
  if (const Op tuned = rows.by_kernel(cpu::kSoftmax, {rows.x}, false)) return tuned;
  const Op weights = exp(rows.shifted());
  return weights / rows.sum(weights);
}

Op log_softmax(Call& call) {
  const SoftmaxRows rows(call, "self");
  if (const Op tuned = rows.by_kernel(cpu::kSoftmax, {rows.x}, true)) return tuned;
  const Op shifted = rows.shifted();
  return shifted - log(rows.sum(exp(shifted)));
}

Op softmax_backward(Call& call) {
  const SoftmaxRows output(call, "output");
  const Op grad = call.tensor("grad_output", output.x.dtype());
  if (const Op tuned = output.by_kernel(cpu::kSoftmaxBackward, {grad, output.x}, false))
    return tuned;
  return output.x * (grad - output.sum(grad * output.x));
}

Op log_softmax_backward(Call& call) {
  const SoftmaxRows output(call, "output");
  const Op grad = call.tensor("grad_output", output.x.dtype());
  if (const Op tuned = output.by_kernel(cpu::kSoftmaxBackward, {grad, output.x}, true))
    return tuned;
  return grad - exp(output.x) * output.sum(grad);
}

}  // namespace

void add_activations(Table& table) {
  table.add("relu", relu);
  table.add("threshold", threshold);
  table.add("threshold_backward", threshold_backward);
  table.add("leaky_relu", [](Call& call) { return leaky(call, "self"); });
  table.add("leaky_relu_backward", [](Call& call) { return leaky(call, "grad_output"); },
            {.static_scalars = {"negative_slope"}});
  table.add("hardtanh", hardtanh);
  table.add("hardtanh_backward", hardtanh_backward);
  table.add("hardshrink_backward softshrink_backward", shrink_backward);
  table.add("gelu", gelu);
  table.add("gelu_backward", gelu_backward);
  table.add("silu", silu);
  table.add("silu_backward", silu_backward);
  table.add("sigmoid_backward", sigmoid_backward, {.complex = true});
  table.add("tanh_backward", tanh_backward, {.complex = true});
  table.add("_softmax", softmax);
  table.add("_log_softmax", log_softmax);
  table.add("_softmax_backward_data", softmax_backward);
  table.add("_log_softmax_backward_data", log_softmax_backward);
}

}  // namespace torch_pjrt::ops
