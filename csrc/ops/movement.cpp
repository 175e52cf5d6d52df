// Ops that fill, copy, join or mask, and compute nothing.
#include "cpu/kernels.h"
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
  constexpr size_t kMostFusedParts = 16;
  const int64_t axis = call.axis("dim", type.rank());
  if (!call.builder().target.cpu_kernels || parts.size() <= kMostFusedParts)
    return concatenate(parts, axis);
  const int64_t rows = product(pick(type.dims, range(0, axis)));
  for (Op& part : parts) part = reshape(part, {rows, part.numel() / rows});
  return cpu::kConcatenate.lower(parts, {}, {{type.dtype, {rows, type.numel() / rows}}})[0];
}

Op flip(Call& call) {
  const Op x = call.tensor("self");
  return call.integers("dims").empty() ? x : reverse(x, call.axes("dims", x.rank()));
}

// The shift is in range.
Op roll(Call& call) {
  const Op x = call.tensor("self");
  const int64_t axis = call.integer("dim");
  const int64_t size = x.dim(axis);
  const Op shift = call.tensor("shift");
  if (const std::optional<int64_t> known = shift.known_integer()) {
    if (*known == 0) return x;
    return hlo::concatenate(
        {slice_axis(x, axis, size - *known, *known), slice_axis(x, axis, 0, size - *known)}, axis);
  }
  Ops starts(x.rank(), call.builder().integer(0));
  starts[axis] = call.builder().integer(size) - shift;
  return bitcast(dynamic_slice(for_moving(hlo::concatenate({x, x}, axis)), starts, x.dims()),
                 x.dtype());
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
  const Traits complex{.complex = true, .moves_data = true};
  table.add("fill_.Scalar fill_.Tensor", [](Call& call) { return call.tensor("value"); }, complex);
  table.add(
      "zero_", [](Call& call) { return call.builder().real(0, call.result().dtype); }, complex);
  table.add("copy_", [](Call& call) { return call.tensor("src"); }, complex);
  table.add("cat", join_tensors,
            {.complex = true, .derives_sizes = true, .concatenates = true, .moves_data = true});
  table.add("torch_pjrt::roll", roll, complex);
  table.add("flip", flip, complex);
  table.add("tril", [](Call& call) { return triangle(call, true); }, complex);
  table.add("triu", [](Call& call) { return triangle(call, false); }, complex);
  table.add("constant_pad_nd", constant_pad, {.complex = true, .derives_sizes = true});
}

}  // namespace torch_pjrt::ops
