// One direction of one recurrent layer, as a loop, so that compiling does not grow with its length.
// Sequences are [time, batch, feature]; "inputs" has the input's share of the gates already.
#include "cpu/recurrent.h"

#include "cpu/kernels.h"
#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// One step, from the two shares of the gates and the state before it. Only an LSTM uses `c`.
class Cell {
 public:
  struct Gradients {
    Op input;
    Op hidden;
    Op h;  // Apart from what passes through `hidden`.
    Op c;
  };

  Cell(std::string kind, Op input, Op hidden, Op h, Op c)
      : kind_(std::move(kind)), hidden_(hidden), h_(h), c_(c), next_c_(c) {
    const Op sum = input + hidden;
    if (kind_ == "lstm") {
      gates_ = {sigmoid(part(sum, 0)), sigmoid(part(sum, 1)), tanh(part(sum, 2)),
                sigmoid(part(sum, 3))};
      next_c_ = gates_[1] * c + gates_[0] * gates_[2];
      next_h_ = gates_[3] * tanh(next_c_);
    } else if (kind_ == "gru") {
      gates_ = {sigmoid(part(sum, 0)), sigmoid(part(sum, 1))};
      gates_.push_back(tanh(part(input, 2) + gates_[0] * part(hidden, 2)));
      next_h_ = gates_[2] + gates_[1] * (h - gates_[2]);
    } else {
      next_h_ = kind_ == "tanh" ? tanh(sum) : select(sum < 0, 0, sum);
    }
  }

  Ops next() const { return {next_h_, next_c_}; }

  Gradients back(Op dh, Op dc) const {
    const Op none = full(dh.builder(), dh.type(), 0);
    const auto slope = [&](int gate) { return gates_[gate] * (1 - gates_[gate]); };
    if (kind_ == "lstm") {
      const Op squashed = tanh(next_c_);
      dc = dc + dh * gates_[3] * (1 - squashed * squashed);
      const Op sum =
          hlo::concatenate({dc * gates_[2] * slope(0), dc * c_ * slope(1),
                            dc * gates_[0] * (1 - gates_[2] * gates_[2]), dh * squashed * slope(3)},
                           1);
      return {sum, sum, none, dc * gates_[1]};
    }
    if (kind_ == "gru") {
      const Op fresh = (dh - dh * gates_[1]) * (1 - gates_[2] * gates_[2]);
      const Op reset = fresh * part(hidden_, 2) * slope(0);
      const Op update = dh * (h_ - gates_[2]) * slope(1);
      return {hlo::concatenate({reset, update, fresh}, 1),
              hlo::concatenate({reset, update, fresh * gates_[0]}, 1), dh * gates_[1], dc};
    }
    const Op sum = kind_ == "tanh" ? dh * (1 - next_h_ * next_h_) : select(next_h_ > 0, dh, 0);
    return {sum, sum, none, dc};
  }

 private:
  Op part(Op gates, int64_t index) const {
    return slice_axis(gates, 1, index * h_.dim(1), h_.dim(1));
  }

  std::string kind_;
  Op hidden_;
  Op h_;
  Op c_;
  Ops gates_;
  Op next_h_;
  Op next_c_;
};

Ops starts_at(Op time) { return {time, time.builder().integer(0), time.builder().integer(0)}; }

Op at(Op sequence, Op time) {
  const Dims dims = {sequence.dim(1), sequence.dim(2)};
  return reshape(dynamic_slice(sequence, starts_at(time), joined({1}, dims)), dims);
}

Op with(Op sequence, Op time, Op value) {
  return dynamic_update_slice(sequence, keep_axes(value, {0}), starts_at(time));
}

Op all_steps(Op sequence) {
  return reshape(sequence, {sequence.dim(0) * sequence.dim(1), sequence.dim(2)});
}

// The kernels keep a packed copy of the weight.
Ops by_recurrent_kernel(const Call& call, const cpu::Kernel& kernel, const Ops& operands,
                        std::vector<Type> results) {
  return kernel.lower(operands, {cpu::cell_named(call.text("cell"))}, std::move(results),
                      4 * call.type_of("weight").numel());
}

Results recur(Call& call) {
  const Op inputs = call.widened("inputs");
  const Op weight = call.widened("weight");
  const Op bias = call.widened("bias");
  const Type states{inputs.dtype(), call.result().dims};
  if (is_for_kernels(inputs)) {
    return by_recurrent_kernel(
        call, cpu::kRecur,
        {inputs, call.widened("h"), call.widened("c"), call.tensor("weight"), bias},
        {states, states});
  }
  const Op blank = full(call.builder(), states, 0);
  return hlo::for_loop(
      call.builder().integer(inputs.dim(0)), {blank, blank, call.widened("h"), call.widened("c")},
      [&](Op t, const Ops& now) {
        const Ops next = Cell(call.text("cell"), at(inputs, t),
                              dot_general(now[2], weight, {1}, {1}) + bias, now[2], now[3])
                             .next();
        return Ops{with(now[0], t, next[0]), with(now[1], t, next[1]), next[0], next[1]};
      });
}

Op before_each(Call& call, Name first, Name all) {
  const Op later = call.widened(all);
  return hlo::concatenate(
      {keep_axes(call.widened(first), {0}), slice_axis(later, 0, 0, later.dim(0) - 1)}, 0);
}

// The gradients of every step's two shares, and of the first h and c. `hs` are those before each.
Cell::Gradients back_through_steps(Call& call, Op hs, Op hiddens) {
  const Op inputs = call.widened("inputs");
  const Op grad_hs = call.widened("grad_hs");
  const Op grad_cs = call.widened("grad_cs");
  const Type state{inputs.dtype(), call.type_of("h").dims};
  if (is_for_kernels(inputs)) {
    std::vector<Type> types = {inputs.type(), state, state};
    if (call.text("cell") == "gru") types.push_back(inputs.type());
    const Ops done = by_recurrent_kernel(call, cpu::kRecurBackward,
                                         {hiddens, inputs, call.tensor("weight"), hs,
                                          call.widened("c"), call.widened("cs"), grad_hs, grad_cs},
                                         types);
    return {done[done.size() == 4 ? 3 : 0], done[0], done[1], done[2]};
  }
  const Op weight = call.widened("weight");
  const Op cs = before_each(call, "c", "cs");
  const int64_t length = inputs.dim(0);
  hlo::Builder& builder = call.builder();
  const Op blank = full(builder, inputs.type(), 0);
  const Op none = full(builder, state, 0);
  const Ops done = hlo::for_loop(
      builder.integer(length), {blank, blank, none, none}, [&](Op step, const Ops& now) {
        const Op t = builder.integer(length - 1) - step;
        const Cell::Gradients grad =
            Cell(call.text("cell"), at(inputs, t), at(hiddens, t), at(hs, t), at(cs, t))
                .back(now[2] + at(grad_hs, t), now[3] + at(grad_cs, t));
        return Ops{with(now[0], t, grad.input), with(now[1], t, grad.hidden),
                   grad.h + dot_general(grad.hidden, weight, {1}, {0}), grad.c};
      });
  return {done[0], done[1], done[2], done[3]};
}

Results recur_backward(Call& call) {
  const Op hs = before_each(call, "h", "hs");
  const Op hiddens =
      matmul_along(all_steps(hs), 1, call.widened("weight"), 1, call.widened("bias"));
  const Cell::Gradients grad =
      back_through_steps(call, hs, reshape(hiddens, call.type_of("inputs").dims));
  return {grad.input, grad.h, grad.c, matmul_along(all_steps(grad.hidden), 0, all_steps(hs), 0),
          sum_of(grad.hidden, {0, 1})};
}

}  // namespace

void add_recurrent(Table& table) {
  table.add("torch_pjrt::recur", recur);
  table.add("torch_pjrt::recur_backward", recur_backward);
}

}  // namespace torch_pjrt::ops
