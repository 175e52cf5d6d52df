// The loop of one recurrent layer, which ops/recurrent.cpp lowers: by the tuned kernels, or where
// those do not serve, as in float64, by ATen's ops.
#include <ATen/ATen.h>

#include "cpu/recurrent.h"
#include "interpret/tuned.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

// In the type that arithmetic is done in.
std::vector<Tensor> widened_tensors(const OwnCall& call) {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i + 1 < call.arguments.size(); ++i)
    tensors.push_back(call.tensor(i)
                          .to(c10::promoteTypes(call.tensor(i).scalar_type(), at::kFloat))
                          .contiguous());
  return tensors;
}

bool is_tuned(const OwnCall& call, const Tensor& inputs) {
  return inputs.scalar_type() == at::kFloat && allows_kernels(call);
}

// The gates after their activations, along the last axis, from their two shares.
Tensor gates_of(const std::string& cell, const Tensor& input, const Tensor& hidden, int64_t size) {
  Tensor sum = input + hidden;
  if (cell == "tanh") return sum.tanh_();
  if (cell == "relu") return sum.relu_();
  const auto part = [&](const Tensor& x, int64_t gate) { return x.narrow(-1, gate * size, size); };
  if (cell == "lstm") {
    const Tensor fresh = part(sum, 2).tanh();
    part(sum.sigmoid_(), 2).copy_(fresh);
  } else {
    sum.sigmoid_();
    part(sum, 2).copy_(at::addcmul(part(input, 2), part(sum, 0), part(hidden, 2)).tanh_());
  }
  return sum;
}

bool recur(const OwnCall& call) {
  const std::vector<Tensor> given = widened_tensors(call);
  const std::string& cell = call.arguments.back().toStringRef();
  if (is_tuned(call, given[0])) {
    const KernelResult hs(call.result(0), at::kFloat);
    const KernelResult cs(call.result(1), at::kFloat);
    run_on_tensors(cpu::kRecur, given, {hs.written, cs.written}, {cpu::cell_named(cell)});
    hs.finish();
    cs.finish();
    return true;
  }
  const Tensor weight = given[3].t().contiguous();
  Tensor h = given[1];
  Tensor c = given[2];
  const Tensor hs = call.result(0);
  const Tensor cs = call.result(1);
  for (int64_t t = 0; t < hs.size(0); ++t) {
    const std::vector<Tensor> gates =
        gates_of(cell, given[0][t], call.matmul(h, weight).add_(given[4]), h.size(1))
            .split(h.size(1), 1);
    if (cell == "lstm") {
      c = (gates[1] * c).addcmul_(gates[0], gates[2]);
      h = c.tanh().mul_(gates[3]);
    } else {
      h = cell == "gru" ? at::addcmul(gates[2], gates[1], h - gates[2]) : gates[0];
    }
    hs[t].copy_(h);
    cs[t].copy_(c);
  }
  return true;
}

// How the gradients of a step follow from those of its new state, for all steps at once. The first
// two are [time, batch, gate, feature].
struct Slopes {
  Slopes(const std::string& cell, const Tensor& inputs, const Tensor& hiddens, const Tensor& h,
         const Tensor& c) {
    const std::vector<Tensor> gates =
        gates_of(cell, inputs, hiddens, h.size(2)).split(h.size(2), 2);
    const auto slope = [&](int gate) { return gates[gate] * (1 - gates[gate]); };
    if (cell == "lstm") {
      const Tensor squashed = (gates[1] * c).addcmul_(gates[0], gates[2]).tanh_();
      input = hidden = at::stack({gates[2] * slope(0), c * slope(1),
                                  gates[0] * (1 - gates[2].square()), squashed * slope(3)},
                                 2);
      h_to_c = gates[3] * (1 - squashed.square());
      kept = gates[1];
    } else if (cell == "gru") {
      const Tensor fresh = (1 - gates[1]) * (1 - gates[2].square());
      const Tensor reset = fresh * hiddens.narrow(2, 2 * h.size(2), h.size(2)) * slope(0);
      const Tensor update = (h - gates[2]) * slope(1);
      input = at::stack({reset, update, fresh}, 2);
      hidden = at::stack({reset, update, fresh * gates[0]}, 2);
      kept = gates[1];
    } else {
      input = hidden =
          (cell == "tanh" ? 1 - gates[0].square() : (gates[0] > 0).to(h.dtype())).unsqueeze(2);
    }
  }

  Tensor input;
  Tensor hidden;
  Tensor h_to_c;
  // The share of the old state that stays: of an LSTM's c, or of a GRU's h.
  Tensor kept;
};

Tensor before_each(const Tensor& first, const Tensor& all) {
  return at::cat({first.unsqueeze(0), all.slice(0, 0, -1)});
}

// The gradients of every step's hidden share, of the first h and c, and of the inputs' share. `hs`
// are those before each step.
std::vector<Tensor> back_through_steps(const OwnCall& call, const std::vector<Tensor>& given,
                                       const Tensor& hs, const Tensor& hiddens) {
  const std::string& cell = call.arguments.back().toStringRef();
  const Tensor& weight = given[3];
  Tensor dh = at::zeros_like(given[1]);
  Tensor dc = at::zeros_like(given[1]);
  if (is_tuned(call, hs)) {
    const std::vector<Tensor> results = {hiddens, dh, dc,
                                         cell == "gru" ? at::empty_like(hiddens) : hiddens};
    run_on_tensors(cpu::kRecurBackward,
                   {hiddens, given[0], weight, hs, given[2], given[6], given[7], given[8]}, results,
                   {cpu::cell_named(cell)});
    return results;
  }
  // Each step's slopes are multiplied in place, and become its gradients.
  const Slopes slopes(cell, given[0], hiddens, hs, before_each(given[2], given[6]));
  for (int64_t t = hs.size(0); t-- > 0;) {
    dh.add_(given[7][t]);
    dc.add_(given[8][t]);
    const Tensor hidden = slopes.hidden[t];
    if (cell == "lstm") {
      hidden.narrow(1, 0, 3).mul_(dc.addcmul_(dh, slopes.h_to_c[t]).unsqueeze(1));
      hidden.select(1, 3).mul_(dh);
      dc.mul_(slopes.kept[t]);
    } else {
      hidden.mul_(dh.unsqueeze(1));
    }
    if (cell == "gru") slopes.input[t].mul_(dh.unsqueeze(1));
    const Tensor through_weight = call.matmul(hidden.flatten(1), weight);
    dh = cell == "gru" ? through_weight.addcmul_(dh, slopes.kept[t]) : through_weight;
  }
  return {slopes.hidden.flatten(2), dh, dc, slopes.input.flatten(2)};
}

bool recur_backward(const OwnCall& call) {
  const std::vector<Tensor> given = widened_tensors(call);
  const Tensor hs = before_each(given[1], given[5]);
  const Tensor hiddens = call.matmul(hs.flatten(0, 1), given[3].t()).add_(given[4]);
  const std::vector<Tensor> grads =
      back_through_steps(call, given, hs, hiddens.view(given[0].sizes()));
  const Tensor rows = grads[0].flatten(0, 1);
  const std::array results = {grads[3], grads[1], grads[2], call.matmul(rows.t(), hs.flatten(0, 1)),
                              rows.sum(0)};
  for (size_t i = 0; i < results.size(); ++i) call.result(i).copy_(results.at(i));
  return true;
}

}  // namespace

void add_recurrent_kernels(OwnKernels& kernels) {
  kernels["torch_pjrt::recur"] = recur;
  kernels["torch_pjrt::recur_backward"] = recur_backward;
}

}  // namespace torch_pjrt::interpret
