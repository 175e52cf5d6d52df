// The fused optimizers and the gradient scaler's ops, for one parameter at a time.
#include <cmath>

#include "cpu/kernels.h"
#include "hlo/partitioning.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// One parameter's update. It changes nothing if the gradient scaler has found an infinity.
class Step {
 public:
  explicit Step(Call& call)
      : parameter(call.widened("self")), grad(call.widened("grads")), call_(call) {
    if (call.has("grad_scale")) {
      grad = grad / rounded(setting("grad_scale"));
      write("grads", grad);
    }
    if (call.flag("maximize")) grad = -grad;
  }

  Op setting(Name name) const { return reshape(call_.tensor(name, DType::kF64), {}); }
  Op rounded(Op number) const { return convert(number, parameter.dtype()); }
  Op state(Name name) const { return call_.tensor(name, parameter.dtype()); }

  Op decayed_grad() const {
    const Op decay = rounded(setting("weight_decay"));
    return select(eq(decay, 0), grad, grad + decay * parameter);
  }

  void write(Name name, Op value) const {
    call_.mutate(name, call_.has("found_inf")
                           ? select(eq(setting("found_inf"), 1), state(name), value)
                           : value);
  }

  Op parameter;
  Op grad;

 private:
  Call& call_;
};

bool adam_by_kernel(const Step& step, bool decoupled) {
  Ops operands = {step.parameter, step.state("exp_avgs"), step.state("exp_avg_sqs"), step.grad};
  // The update is elementwise, so it takes the arrays as they lie.
  const Dims order = has_channels_last(step.parameter) ? channels_last_order(step.parameter.rank())
                                                       : range(0, step.parameter.rank());
  for (Op& each : operands) each = transpose(each, order);
  for (const char* name : {"lr", "beta1", "beta2", "weight_decay", "eps", "state_steps"})
    operands.push_back(step.setting(name));
  Ops updated = hlo::by_kernel_on_like_shards(operands, 3, {}, [&](const Ops& given) {
    return cpu::kAdam.lower(given, {decoupled}, std::vector(3, given[0].type()));
  });
  if (updated.empty()) return false;
  for (Op& each : updated) each = transpose(each, inverse_permutation(order));
  step.write("self", updated[0]);
  step.write("exp_avgs", updated[1]);
  step.write("exp_avg_sqs", updated[2]);
  return true;
}

template <bool kDecoupled>
Results adam(Call& call) {
  const Step step(call);
  if (!call.flag("amsgrad") && !call.has("found_inf") && adam_by_kernel(step, kDecoupled))
    return Ops{};
  const Op grad = kDecoupled ? step.grad : step.decayed_grad();
  const Op rate = step.setting("lr");
  const Op beta1 = step.setting("beta1");
  const Op beta2 = step.setting("beta2");
  const Op count = step.setting("state_steps");
  const Op mean = lerp(step.state("exp_avgs"), grad, step.rounded(1 - beta1));
  Op square =
      step.state("exp_avg_sqs") * step.rounded(beta2) + step.rounded(1 - beta2) * grad * grad;
  step.write("exp_avgs", mean);
  step.write("exp_avg_sqs", square);
  if (call.flag("amsgrad")) {
    square = maximum(square, step.state("max_exp_avg_sqs"));
    step.write("max_exp_avg_sqs", square);
  }
  const Op spread =
      sqrt(square) / step.rounded(sqrt(1 - pow(beta2, count))) + step.rounded(step.setting("eps"));
  const Op kept = kDecoupled
                      ? step.parameter * step.rounded(1 - rate * step.setting("weight_decay"))
                      : step.parameter;
  step.write("self", kept - step.rounded(rate / (1 - pow(beta1, count))) * mean / spread);
  return Ops{};
}

Results sgd(Call& call) {
  const Step step(call);
  Op direction = step.decayed_grad();
  if (!call.list("momentum_buffer_list").empty()) {
    const Op momentum = step.rounded(step.setting("momentum"));
    const Op velocity = call.flag("is_first_step")
                            ? direction
                            : step.state("momentum_buffer_list") * momentum +
                                  direction * step.rounded(1 - step.setting("dampening"));
    step.write("momentum_buffer_list", velocity);
    direction = call.flag("nesterov") ? direction + momentum * velocity : velocity;
  }
  step.write("self", step.parameter - step.rounded(step.setting("lr")) * direction);
  return Ops{};
}

Results adagrad(Call& call) {
  const Step step(call);
  const Op grad = step.decayed_grad();
  const Op sum = step.state("state_sums") + grad * grad;
  const Op rate =
      step.setting("lr") / (1 + (step.setting("state_steps") - 1) * step.setting("lr_decay"));
  step.write("state_sums", sum);
  step.write("self", step.parameter - step.rounded(rate) * grad /
                                          (sqrt(sum) + step.rounded(step.setting("eps"))));
  return Ops{};
}

Results unscale(Call& call) {
  const Op grad = call.widened("self");
  const Op is_bad = any_of(~(abs(grad) < HUGE_VAL));
  call.mutate("found_inf", select(is_bad, 1, call.tensor("found_inf")));
  call.mutate("self", grad * reshape(call.tensor("inv_scale", grad.dtype()), {}));
  return Ops{};
}

Op update_scale(Call& call) {
  const Op scale = flatten(call.tensor("self"));
  const Op overflowed = flatten(call.tensor("found_inf", DType::kBool));
  const Op streak = flatten(call.tensor("growth_tracker")) + 1;
  const Op is_due = eq(streak, call.number("growth_interval"));
  const Op grown = scale * call.number("scale_growth_factor");
  call.mutate("growth_tracker", select(overflowed | is_due, 0, streak));
  return select(overflowed, scale * call.number("scale_backoff_factor"),
                select(is_due & (grown < HUGE_VAL), grown, scale));
}

}  // namespace

void add_optimizers(Table& table) {
  const Traits traits{.dynamic_floats = {"lr", "beta1", "beta2", "weight_decay", "eps", "momentum",
                                         "dampening", "lr_decay"},
                      .per_tensor = true};
  table.add("_fused_adam_ _fused_adam_.tensor_lr", adam<false>, traits);
  table.add("_fused_adamw_ _fused_adamw_.tensor_lr", adam<true>, traits);
  table.add("_fused_sgd_ _fused_sgd_.tensor_lr", sgd, traits);
  table.add("_fused_adagrad_ _fused_adagrad_.tensor_lr", adagrad, traits);
  table.add("_amp_foreach_non_finite_check_and_unscale_", unscale, traits);
  table.add("_amp_update_scale_", update_scale);
}

}  // namespace torch_pjrt::ops
