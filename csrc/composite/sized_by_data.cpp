// Ops whose result's size depends on the data. Each reads that size, and records the rest.
#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "dispatch/fallback.h"
#include "dispatch/lowered_op.h"

namespace torch_pjrt::composite {
namespace {

using at::Tensor;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

// For the arguments that are wrong or rare, where the CPU has the error or the answer.
template <typename Op, typename... Arguments>
torch::jit::Stack on_cpu(const Arguments&... arguments) {
  torch::jit::Stack stack = {arguments...};
  dispatch::fall_back(c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name),
                      &stack);
  return stack;
}

Triple triple_of(const torch::jit::Stack& stack) {
  return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor()};
}

Tensor& into(Tensor& out, const Tensor& result, const char* op) {
  TORCH_CHECK(out.scalar_type() == result.scalar_type(), op,
              ": Expected out tensor to have scalar type ", result.scalar_type(),
              " but got scalar type ", out.scalar_type());
  at::assert_no_internal_overlap(out);
  if (at::native::resize_output(out, result.sizes()))
    out.as_strided_(result.sizes(), result.strides());
  return out.copy_(result);
}

Tensor positions_of(const Tensor& mask) {
  return at::nonzero_static(mask, at::count_nonzero(mask).item<int64_t>());
}

Tensor nonzero(const Tensor& self) {
  const Tensor rows = positions_of(self);
  return at::empty_strided(rows.sizes(), {1, rows.size(0)}, rows.options()).copy_(rows);
}

Tensor& nonzero_out(const Tensor& self, Tensor& out) {
  return into(out, composite::nonzero(self), "nonzero");
}

Tensor masked_select(const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const auto [flags, values] = at::expand_outplace(mask, self);
  return values->flatten().index_select(0, positions_of(flags->flatten()).squeeze(1));
}

Tensor& masked_select_out(const Tensor& self, const Tensor& mask, Tensor& out) {
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, self);
  at::assert_no_overlap(out, mask);
  return into(out, composite::masked_select(self, mask), "masked_select");
}

// The runs of equal neighbours in a vector: their values, each element's run, and their lengths.
Triple runs_of(const Tensor& line) {
  const Tensor changes = line.slice(0, 1).ne(line.slice(0, 0, -1));
  const Tensor is_first = at::constant_pad_nd(changes, {1, 0}, true);
  const Tensor starts = positions_of(is_first).squeeze(1);
  const Tensor ends = at::constant_pad_nd(starts.slice(0, 1), {0, 1}, line.numel());
  return {line.index_select(0, starts), is_first.cumsum(0) - 1, ends - starts};
}

Tensor if_wanted(bool wanted, const Tensor& tensor) {
  return wanted ? tensor : tensor.new_empty({0});
}

Triple unique(const Tensor& self, bool sorted, bool inverse, bool counts) {
  if (self.numel() == 0) {
    const Tensor none = self.new_empty({0}, at::kLong);
    return {self.new_empty({0}), inverse ? none.new_empty(self.sizes()) : none.clone(), none};
  }
  if (self.is_complex())
    return triple_of(on_cpu<at::_ops::_unique2>(self, sorted, inverse, counts));
  const auto [line, order] = self.flatten().sort();
  const auto [values, runs, lengths] = runs_of(line);
  return {values, if_wanted(inverse, runs.scatter(0, order, runs).view(self.sizes())),
          if_wanted(counts, lengths)};
}

std::tuple<Tensor, Tensor> unique_without_counts(const Tensor& self, bool sorted, bool inverse) {
  const auto [values, places, counts] = unique(self, sorted, inverse, false);
  return {values, places};
}

Triple unique_consecutive(const Tensor& self, bool inverse, bool counts,
                          std::optional<int64_t> dim) {
  if (dim || self.numel() == 0) {
    return triple_of(on_cpu<at::_ops::unique_consecutive>(self, inverse, counts, dim));
  }
  const auto [values, runs, lengths] = runs_of(self.flatten());
  return {values, if_wanted(inverse, runs.view(self.sizes())), if_wanted(counts, lengths)};
}

Tensor repeat_interleave(const Tensor& repeats, std::optional<int64_t> size) {
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  TORCH_CHECK(repeats.scalar_type() == at::kLong || repeats.scalar_type() == at::kInt,
              "repeats has to be Long or Int tensor");
  if (repeats.numel() == 0) return at::empty_like(repeats);
  if (!size) {
    const Tensor summary = at::stack({repeats.min(), repeats.sum()}).cpu();
    TORCH_CHECK(summary[0].item<int64_t>() >= 0, "repeats can not be negative");
    size = summary[1].item<int64_t>();
  }
  static auto* const kernel = new dispatch::LoweredOp(
      c10::Dispatcher::singleton().findSchemaOrThrow("torch_pjrt::repeat_interleave", ""),
      &ops::lowerings().entries().at("torch_pjrt::repeat_interleave"));
  TORCH_CHECK(*size != 0 || repeats.eq(0).all().item<bool>(),
              "repeat_interleave: output_size is 0, but the repeats are not");
  torch::jit::Stack stack = {repeats, *size};
  kernel->record(stack);
  return stack[0].toTensor();
}

Tensor bincount(const Tensor& self, const std::optional<Tensor>& weights, int64_t least) {
  const bool weighted = weights && weights->defined();
  if (self.dim() != 1 || self.numel() == 0 || !at::isIntegralType(self.scalar_type(), false) ||
      least < 0 || (weighted && weights->sizes() != self.sizes())) {
    return on_cpu<at::_ops::bincount>(self, weights, least)[0].toTensor();
  }
  const Tensor range = at::stack({self.min(), self.max()}).cpu();
  TORCH_CHECK(range[0].item<int64_t>() >= 0,
              "bincount only supports 1-d non-negative integral inputs.");
  const Tensor amounts =
      !weighted ? at::ones_like(self, at::kLong)
                : weights->to(weights->scalar_type() == at::kFloat ? at::kFloat : at::kDouble);
  return amounts.new_zeros({std::max(least, range[1].item<int64_t>() + 1)})
      .index_add_(0, self.to(at::kLong), amounts);
}

}  // namespace

// ATen's own would refuse any stand-in for the repeats. This one's CPU kernel only tells the shape.
TORCH_LIBRARY_FRAGMENT(torch_pjrt, library) {
  library.def("repeat_interleave(Tensor repeats, int size) -> Tensor",
              [](const Tensor& repeats, int64_t size) { return repeats.new_empty({size}); });
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("nonzero", TORCH_FN(composite::nonzero));
  library.impl("nonzero.out", TORCH_FN(composite::nonzero_out));
  library.impl("masked_select", TORCH_FN(composite::masked_select));
  library.impl("masked_select.out", TORCH_FN(composite::masked_select_out));
  library.impl("_unique", TORCH_FN(unique_without_counts));
  library.impl("_unique2", TORCH_FN(unique));
  library.impl("unique_consecutive", TORCH_FN(composite::unique_consecutive));
  library.impl("repeat_interleave.Tensor", TORCH_FN(composite::repeat_interleave));
  library.impl("bincount", TORCH_FN(composite::bincount));
}

}  // namespace torch_pjrt::composite
