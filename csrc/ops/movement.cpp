// Ops that fill, copy, join or mask, and compute nothing.
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

Op join_tensors(Call& call) {
  const Type& type = call.result();
  Ops parts;
  for (const std::optional<Operand>& part : call.list("tensors")) {
    if (part && part->type.numel() != 0) parts.push_back(convert(call.tensor(*part), type.dtype));
  }
  return concatenate(parts, call.axis("dim", type.rank()));
}

Op flip(Call& call) {
  const Op x = call.tensor("self");
  return call.integers("dims").empty() ? x : reverse(x, call.axes("dims", x.rank()));
}

Op triangle(Call& call, bool lower) {
  const Op x = call.tensor("self");
  const Op diagonals = positions(call.builder(), x.dims(), x.rank() - 1) -
                       positions(call.builder(), x.dims(), x.rank() - 2);
  const Op edge = call.tensor("diagonal");
  return select(lower ? diagonals <= edge : diagonals >= edge, x, 0);
}

Op constant_pad(Call& call) {
  const Op x = call.tensor("self");
  const Dims amounts = call.integers("pad");
  Dims low(x.rank(), 0);
  Dims high(x.rank(), 0);
  for (size_t i = 0; 2 * i < amounts.size(); ++i) {
    low[x.rank() - 1 - i] = amounts[2 * i];
    high[x.rank() - 1 - i] = amounts[2 * i + 1];
  }
  return pad(x, call.tensor("value", x.dtype()), low, high);
}

}  // namespace

void add_movement(Table& table) {
  const Traits complex{.complex = true};
  table.add("fill_.Scalar fill_.Tensor", [](Call& call) { return call.tensor("value"); }, complex);
  table.add(
      "zero_", [](Call& call) { return call.builder().real(0, call.result().dtype); }, complex);
  table.add("copy_", [](Call& call) { return call.tensor("src"); }, complex);
  table.add("cat", join_tensors, {.complex = true, .derives_sizes = true, .concatenates = true});
  table.add("flip", flip, complex);
  table.add("tril", [](Call& call) { return triangle(call, true); }, complex);
  table.add("triu", [](Call& call) { return triangle(call, false); }, complex);
  table.add("constant_pad_nd", constant_pad, {.complex = true, .derives_sizes = true});
}

}  // namespace torch_pjrt::ops
