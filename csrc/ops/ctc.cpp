// The loss of connectionist temporal classification, as loops over time. composite/ctc.cpp gives
// these ops padded targets, and the lengths as arrays. A path is a sequence of states: the
// target's labels, with a blank before, between and after them.
#include <cmath>

#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

Op log_sum_exp(const Ops& terms) {
  Op largest = terms[0];
  for (Op term : terms) largest = maximum(largest, term);
  largest = select(eq(largest, -HUGE_VAL), 0, largest);
  Op sum;
  for (Op term : terms) sum = sum ? sum + exp(term - largest) : exp(term - largest);
  return log(sum) + largest;
}

// Arrays of states are [batch, state].
struct Lattice {
  explicit Lattice(Call& call)
      : builder(call.builder()),
        log_probs(call.tensor("log_probs")),
        labels(pad(call.checked_indices(call.tensor("targets"), log_probs.dim(2)),
                   call.tensor("blank"), {0, 1}, {0, 1}, {0, 1})),
        places(
            coordinates_along(broadcast_to(labels, joined({log_probs.dim(0)}, labels.dims())), 2)),
        emissions(gather(log_probs, places)),
        state(positions(builder, labels.dims(), 1)),
        last_state(2 * with_last_axis(call.tensor("target_lengths"))),
        lengths(with_last_axis(call.tensor("input_lengths"))) {}

  Op only(Op is_kept, hlo::Term value) const {
    return select(is_kept, value, builder.real(-HUGE_VAL, log_probs.dtype()));
  }

  // The logarithm of the probability of all paths from one end of time into each state, for each
  // time, and then for the last one alone. `direction` is 1 or -1.
  Ops sum_paths(int64_t direction) const {
    const int64_t times = log_probs.dim(0);
    const auto earlier = [&](Op x, int64_t steps) {
      return pad(x, lowest(builder, x.dtype()), {0, steps * direction}, {0, -steps * direction});
    };
    const Op may_skip = ne(labels, earlier(labels, 2));
    const Op start = only(direction > 0 ? eq(state, 0) : eq(state, last_state), 0);
    return hlo::for_loop(
        builder.integer(times), {full(builder, emissions.type(), 0), start},
        [&](Op step, const Ops& now) {
          const Op t = direction > 0 ? step : builder.integer(times - 1) - step;
          const Ops at = {t, builder.integer(0), builder.integer(0)};
          const Op emitted =
              reshape(dynamic_slice(emissions, at, joined({1}, labels.dims())), labels.dims());
          const Op arrived =
              log_sum_exp({now[1], earlier(now[1], 1), only(may_skip, earlier(now[1], 2))});
          const Op next = select(t < lengths, only(state <= last_state, arrived + emitted), now[1]);
          return Ops{dynamic_update_slice(now[0], keep_axes(next, {0}), at), next};
        });
  }

  hlo::Builder& builder;
  Op log_probs;
  Op labels;
  Op places;
  Op emissions;
  Op state;
  Op last_state;
  Op lengths;
};

Results ctc_loss(Call& call) {
  const Lattice lattice(call);
  const Ops alpha = lattice.sum_paths(1);
  const auto ending_in = [&](Op state) {
    return reduce_max(lattice.only(eq(lattice.state, state), alpha[1]), {1});
  };
  return {-log_sum_exp({ending_in(lattice.last_state), ending_in(lattice.last_state - 1)}),
          transpose(alpha[0], {1, 0, 2})};
}

// As PyTorch's, it is the gradient of the logits whose softmax the input is.
Op ctc_loss_backward(Call& call) {
  const Lattice lattice(call);
  const Op log_probs = lattice.log_probs;
  const Op loss = with_last_axis(call.tensor("loss"));
  const Op through = transpose(call.tensor("log_alpha"), {1, 0, 2}) + lattice.sum_paths(-1)[0];
  const Op shares =
      select(lattice.state <= lattice.last_state, exp(through + loss - lattice.emissions), 0);
  const Op occupancy =
      scatter(full(call.builder(), log_probs.type(), 0), lattice.places, shares, std::plus<>());
  const Op is_impossible = eq(loss, HUGE_VAL);
  const Op grad =
      select(is_impossible | eq(log_probs, -HUGE_VAL), NAN, exp(log_probs) - occupancy) *
      with_last_axis(call.tensor("grad"));
  const Op is_used = positions(call.builder(), log_probs.dims(), 0) < lattice.lengths;
  return select(call.flag("zero_infinity") ? is_used & ~is_impossible : is_used, grad, 0);
}

std::vector<Type> ctc_types(const Signature& call) {
  const auto [dtype, dims] = call.type_of("log_probs");
  return {{dtype, {dims[1]}}, {dtype, {dims[1], dims[0], 2 * call.type_of("targets").dims[1] + 1}}};
}

}  // namespace

void add_ctc(Table& table) {
  table.add("torch_pjrt::ctc_loss", ctc_loss, {.result_types = ctc_types});
  table.add("torch_pjrt::ctc_loss_backward", ctc_loss_backward,
            {.result_types = [](const Signature& call) {
              return std::vector{call.type_of("log_probs")};
            }});
}

}  // namespace torch_pjrt::ops
