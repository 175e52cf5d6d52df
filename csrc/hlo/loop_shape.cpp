#include "hlo/loop_shape.h"

#include <algorithm>

#include "hlo/broadcast.h"
#include "hlo/reshape.h"

namespace torch_pjrt::hlo {
namespace {

// Smaller arrays are not worth the extra text.
constexpr int64_t kFewestElements = 4096;
constexpr int64_t kLongRow = 64;

bool comes_from(Op x, Origin::Kind kind) { return x.origin().kind == kind; }

bool is_splat(Op x) { return comes_from(x, Origin::kBroadcast) && x.origin().source.rank() == 0; }

// Empty unless the operands are transposes of one order, and broadcasts.
Dims shared_permutation(const Ops& operands) {
  Dims shared;
  for (Op x : operands) {
    if (comes_from(x, Origin::kBroadcast)) continue;
    if (!comes_from(x, Origin::kTranspose) ||
        x.origin().source.dim(-1) < std::min<int64_t>(x.dim(-1), 16) ||
        (!shared.empty() && shared != x.origin().permutation)) {
      return {};
    }
    shared = x.origin().permutation;
  }
  return shared;
}

// Whether a loop over `dims` finds each operand's elements without dividing in its innermost part.
bool suit(const Ops& operands, const Dims& dims) {
  return std::ranges::all_of(
      operands, [&](Op x) { return x.is_linear() || before_reshape(x).dim(-1) == dims.back(); });
}

// For the partitioner: each axis in as many parts as any operand had it.
Dims unmerged_dims(const Ops& operands) {
  std::vector<Dims> groups = unmerged_sizes(operands[0]);
  for (Op x : operands) {
    const std::vector<Dims> own = unmerged_sizes(x);
    for (size_t axis = 0; axis < own.size(); ++axis) {
      if (own[axis].size() > groups[axis].size()) groups[axis] = own[axis];
    }
  }
  return concatenated(groups);
}

Dims loop_dims(const Ops& operands) {
  Dims dims = operands[0].dims();
  for (Op x : operands) {
    const Dims& earlier = before_reshape(x).dims();
    if (earlier != dims && earlier.back() >= std::min(dims.back(), kLongRow) &&
        suit(operands, earlier))
      return earlier;
  }
  if (!std::ranges::all_of(operands, &Op::is_linear)) return dims;
  while (dims.back() < kLongRow) {
    const int64_t row = dims.back();
    dims.pop_back();
    dims.back() *= row;
  }
  return dims;
}

template <typename Rearrange>
Ops each_rearranged(Ops operands, const Dims& dims, const Rearrange& rearrange) {
  for (Op& x : operands) x = is_splat(x) ? broadcast_to(x.origin().source, dims) : rearrange(x);
  return operands;
}

Op emit_as_given(std::string_view name, const Ops& operands, DType dtype,
                 std::string_view attributes) {
  const Op result =
      operands[0].builder().emit(name, operands, {dtype, operands[0].dims()}, attributes);
  result.is_linear() = std::ranges::all_of(operands, &Op::is_linear);
  return result;
}

}  // namespace

Op emit_elementwise(std::string_view name, const Ops& operands, DType dtype,
                    std::string_view attributes) {
  const Op first = operands[0];
  const auto emit_with = [&](const Dims& dims) {
    if (dims == first.dims()) return emit_as_given(name, operands, dtype, attributes);
    const Ops sources = each_rearranged(operands, dims, [&](Op x) { return reshape(x, dims); });
    return reshape(emit_as_given(name, sources, dtype, attributes), first.dims());
  };
  if (first.builder().target.partitions != 0) return emit_with(unmerged_dims(operands));
  if (!first.builder().target.is_xla_cpu || first.numel() < kFewestElements ||
      std::ranges::all_of(operands, is_splat)) {
    return emit_as_given(name, operands, dtype, attributes);
  }
  if (const Dims order = shared_permutation(operands); !order.empty()) {
    const Dims back = inverse_permutation(order);
    Ops sources = each_rearranged(operands, pick(first.dims(), back),
                                  [&](Op x) { return transpose(x, back); });
    // A transposed broadcast is only another broadcast.
    for (size_t i = 0; i < sources.size(); ++i) {
      if (comes_from(operands[i], Origin::kBroadcast) && !is_splat(operands[i]))
        sources[i].origin() = operands[i].origin();
    }
    return transpose(emit_elementwise(name, sources, dtype, attributes), order);
  }
  return emit_with(loop_dims(operands));
}

}  // namespace torch_pjrt::hlo
