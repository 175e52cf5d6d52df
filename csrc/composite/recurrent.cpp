// nn.LSTM, nn.GRU and nn.RNN. PyTorch would record every time step; here each layer is one loop.
#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

#include "dispatch/lowered_op.h"

namespace torch_pjrt::composite {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The order of the loop's differentiable arguments.
enum Argument : uint8_t { kInputs, kH, kC, kWeight, kBias, kArguments };

variable_list call(const char* name, const variable_list& tensors, const std::string& cell) {
  torch::jit::Stack stack(tensors.begin(), tensors.end());
  stack.emplace_back(cell);
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  variable_list results;
  for (const c10::IValue& result : stack) results.push_back(result.toTensor());
  return results;
}

// The loop in ordinary ops, for gradients of gradients. With the identity for its input weights,
// PyTorch's cell takes the gates as they are.
variable_list unrolled(const variable_list& given, const std::string& cell) {
  const Tensor identity = at::eye(given[kInputs].size(2), given[kInputs].options());
  const Tensor zeros = at::zeros_like(given[kBias]);
  variable_list hs = {given[kH]};
  variable_list cs = {given[kC]};
  for (const Tensor& x : given[kInputs].unbind()) {
    Tensor h;
    Tensor c = cs.back();
    if (cell == "lstm") {
      std::tie(h, c) =
          at::lstm_cell(x, {hs.back(), c}, identity, given[kWeight], zeros, given[kBias]);
    } else {
      auto* step = cell == "gru" ? &at::gru_cell
                                 : (cell == "tanh" ? &at::rnn_tanh_cell : &at::rnn_relu_cell);
      h = step(x, hs.back(), identity, given[kWeight], zeros, given[kBias]);
    }
    hs.push_back(h);
    cs.push_back(c);
  }
  return {at::stack(at::TensorList(hs).slice(1)), at::stack(at::TensorList(cs).slice(1))};
}

variable_list differentiable_gradients(variable_list given, const variable_list& grads,
                                       const std::string& cell) {
  for (Tensor& each : given)
    each = each.requires_grad() ? each.view_as(each) : each.detach().requires_grad_();
  return torch::autograd::grad(unrolled(given, cell), given, grads, true, true, true);
}

struct Loop : torch::autograd::Function<Loop> {
  static variable_list forward(AutogradContext* context, at::TensorList given,
                               const std::string& cell) {
    variable_list saved = given.vec();
    const variable_list states = call("torch_pjrt::recur", saved, cell);
    saved.insert(saved.end(), states.begin(), states.end());
    context->save_for_backward(saved);
    context->saved_data["cell"] = cell;
    return states;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list saved = context->get_saved_variables();
    const std::string& cell = context->saved_data["cell"].toStringRef();
    saved.insert(saved.end(), grads.begin(), grads.end());
    variable_list results =
        at::GradMode::is_enabled()
            ? differentiable_gradients({saved.begin(), saved.begin() + kArguments}, grads, cell)
            : call("torch_pjrt::recur_backward", saved, cell);
    results.emplace_back();
    return results;
  }
};

// Where a packed sequence's rows go in [time, batch], read in one direction. A sequence that has
// ended repeats its last row, and no result or gradient depends on those steps.
struct Padding {
  Padding(c10::IntArrayRef batch_sizes, bool reversed, const Tensor& like) {
    const int64_t batch = batch_sizes[0];
    Dims starts;
    Dims lengths(batch);
    int64_t rows = 0;
    for (int64_t size : batch_sizes) {
      starts.push_back(std::exchange(rows, rows + size));
      for (int64_t i = 0; i < size; ++i) ++lengths[i];
    }
    Dims sources;
    Dims places(rows);
    Dims ends(batch);
    for (int64_t t = 0; t < std::ssize(batch_sizes); ++t) {
      for (int64_t i = 0; i < batch; ++i) {
        const int64_t step = std::min(t, lengths[i] - 1);
        sources.push_back(starts[reversed ? lengths[i] - 1 - step : step] + i);
        if (step == t) ends[i] = places[sources.back()] = t * batch + i;
      }
    }
    const auto uploaded = [&](const Dims& indices) {
      return at::tensor(indices, at::kLong).to(like.device());
    };
    padded_rows = uploaded(sources);
    packed_rows = uploaded(places);
    last_rows = uploaded(ends);
  }

  Tensor padded_rows;
  Tensor packed_rows;
  Tensor last_rows;
};

struct Layers {
  bool is_packed() const { return !batch_sizes.empty(); }
  bool has_valid_batch_sizes() const {
    return std::ranges::is_sorted(batch_sizes, std::greater()) && batch_sizes.back() > 0 &&
           std::reduce(batch_sizes.begin(), batch_sizes.end()) == input.size(0);
  }

  // Whatever else, including what is wrong, is for PyTorch's own code.
  bool fit_a_loop() const {
    if (input.dim() != (is_packed() ? 2 : 3) || (is_packed() && !has_valid_batch_sizes()) ||
        count < 1 || std::ssize(parameters) != count * directions * (has_biases ? 4 : 2) ||
        parameters[1].dim() != 2) {
      return false;
    }
    const auto is_plain = [&](const Tensor& each) {
      return !at::isTensorSubclassLike(each) && each.is_xla() && each.numel() != 0 &&
             each.is_floating_point() && each.dtype() == input.dtype() &&
             !each._fw_grad(0).defined();
    };
    const Dims state = {count * directions,
                        is_packed() ? batch_sizes[0] : input.size(batch_first ? 0 : 1),
                        parameters[1].size(1)};
    return is_plain(input) && is_plain(h) && is_plain(c) &&
           std::ranges::all_of(parameters, is_plain) && h.sizes() == state && c.sizes() == state;
  }

  // Gives the outputs, and the last h and c.
  std::tuple<Tensor, Tensor, Tensor> run_direction(variable_list& given, const std::string& cell,
                                                   bool reversed) const {
    if (!is_packed()) {
      if (reversed) given[kInputs] = given[kInputs].flip(0);
      const variable_list states = Loop::apply(at::TensorList(given), cell);
      return {reversed ? states[0].flip(0) : states[0], states[0][-1], states[1][-1]};
    }
    const Padding padding(batch_sizes, reversed, input);
    given[kInputs] =
        given[kInputs].index_select(0, padding.padded_rows).unflatten(0, {-1, batch_sizes[0]});
    const variable_list states = Loop::apply(at::TensorList(given), cell);
    const auto rows = [&](size_t state, const Tensor& chosen) {
      return states[state].flatten(0, 1).index_select(0, chosen);
    };
    return {rows(0, padding.packed_rows), rows(0, padding.last_rows), rows(1, padding.last_rows)};
  }

  std::tuple<Tensor, Tensor, Tensor> run(const std::string& cell) const {
    Tensor x = batch_first ? input.transpose(0, 1) : input;
    variable_list last_h;
    variable_list last_c;
    for (int64_t layer = 0; layer < count; ++layer) {
      if (layer != 0) x = at::dropout(x, dropout, training);
      variable_list outputs;
      for (int64_t direction = 0; direction < directions; ++direction) {
        const int64_t index = layer * directions + direction;
        const at::TensorList own = parameters.slice(index * (has_biases ? 4 : 2));
        const Tensor inputs = at::linear(x, own[0], has_biases ? own[2] : Tensor());
        variable_list given = {inputs, h[index], c[index], own[1],
                               has_biases ? own[3] : own[1].new_zeros({own[1].size(0)})};
        const auto [output, final_h, final_c] = run_direction(given, cell, direction == 1);
        outputs.push_back(output);
        last_h.push_back(final_h);
        last_c.push_back(final_c);
      }
      x = at::cat(outputs, -1);
    }
    return {batch_first ? x.transpose(0, 1) : x, at::stack(last_h), at::stack(last_c)};
  }

  Tensor input;
  Tensor h;
  Tensor c;
  at::TensorList parameters;
  bool has_biases;
  int64_t count;
  double dropout;
  bool training;
  int64_t directions;
  bool batch_first;
  // Empty unless the input is packed.
  Dims batch_sizes;
};

// All these ops take the same arguments, but that an LSTM has two states, and that a packed input
// is followed by its batch sizes and has no `batch_first`.
void run_layers(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  const std::string& name = op.operator_name().name;
  const std::string cell = name.substr(name.find_last_of(":_") + 1);
  const bool is_packed = op.operator_name().overload_name == "data";
  const auto rest = values.slice(is_packed ? 2 : 1);
  const variable_list state =
      cell == "lstm" ? rest[0].toTensorVector() : variable_list(2, rest[0].toTensor());
  const variable_list parameters = rest[1].toTensorVector();
  Dims batch_sizes;
  if (is_packed && values[1].toTensor().is_cpu() &&
      values[1].toTensor().scalar_type() == at::kLong) {
    const Tensor sizes = values[1].toTensor().contiguous();
    batch_sizes.assign(sizes.const_data_ptr<int64_t>(),
                       sizes.const_data_ptr<int64_t>() + sizes.numel());
  }
  if (state.size() == 2 && is_packed != batch_sizes.empty()) {
    const Layers layers{values[0].toTensor(),
                        state[0],
                        state[1],
                        parameters,
                        rest[2].toBool(),
                        rest[3].toInt(),
                        rest[4].toDouble(),
                        rest[5].toBool(),
                        rest[6].toBool() ? 2 : 1,
                        !is_packed && rest[7].toBool(),
                        batch_sizes};
    if (layers.fit_a_loop()) {
      const auto [output, h, c] = layers.run(cell);
      torch::jit::drop(*stack, values.size());
      torch::jit::push(*stack, output, h);
      if (cell == "lstm") stack->emplace_back(c);
      return;
    }
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

// The loop's CPU kernels only tell the shapes of its results.
void state_shapes(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  const Tensor& h = given[kH].toTensor();
  const Dims sizes = {given[kInputs].toTensor().size(0), h.size(0), h.size(1)};
  torch::jit::push(*stack, h.new_empty(sizes), h.new_empty(sizes));
}

void gradient_shapes(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  for (int i = 0; i < kArguments; ++i)
    stack->emplace_back(given[i].toTensor().new_empty(given[i].toTensor().sizes()));
}

void register_layers(torch::Library& library) {
  for (const char* name : {"lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input",
                           "lstm.data", "gru.data", "rnn_tanh.data", "rnn_relu.data"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_layers>());
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_pjrt, library) {
  using torch::CppFunction;
  const std::string given = "(Tensor inputs, Tensor h, Tensor c, Tensor weight, Tensor bias, ";
  library.def(("recur" + given + "str cell) -> (Tensor, Tensor)").c_str());
  library.def(("recur_backward" + given + "Tensor hs, Tensor cs, Tensor grad_hs, Tensor grad_cs, " +
               "str cell) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  library.impl("recur", c10::kCPU, CppFunction::makeFromBoxedFunction<&state_shapes>());
  library.impl("recur_backward", c10::kCPU, CppFunction::makeFromBoxedFunction<&gradient_shapes>());
  for (const char* name : {"torch_pjrt::recur", "torch_pjrt::recur_backward"}) {
    library.impl(name, c10::kXLA,
                 CppFunction::makeFromBoxedFunctor(std::make_unique<dispatch::LoweredOp>(
                     c10::Dispatcher::singleton().findSchemaOrThrow(name, ""),
                     &ops::lowerings().entries().at(name))));
  }
}

TORCH_LIBRARY_IMPL(aten, XLA, library) { register_layers(library); }
TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { register_layers(library); }

}  // namespace torch_pjrt::composite
