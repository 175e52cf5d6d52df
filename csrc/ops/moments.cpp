#include "ops/moments.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/kernels.h"
#include "ops/common.h"

namespace torch_pjrt::ops {
namespace {

Moments moments_by_kernel(Op x, const Dims& axes, double freedom) {
  const Dims others = other_axes(x.rank(), axes);
  Type kept = x.type();
  for (int64_t axis : axes) kept.dims[axis] = 1;
  Op channels = by_channel(x, axes);
  if (!channels) {
    channels =
        reshape(transpose(x, joined(others, axes)), {1, kept.numel(), x.numel() / kept.numel()});
  }
  const Ops results =
      cpu::kMoments.lower({channels}, {std::bit_cast<int64_t>(freedom)}, {kept, kept, kept});
  return {results[0], results[1], results[2]};
}

Moments plain_moments(Op x, const Dims& axes, double freedom) {
  const Op rough = keep_axes(mean_of(x, axes), axes);
  const Op error = keep_axes(mean_of(x - rough, axes), axes);
  const Op mean = select(abs(error) < HUGE_VAL, rough + error, rough);
  const Op centered = x - mean;
  const Op variance = keep_axes(sum_of(real(centered * conj(centered)), axes), axes) / freedom;
  return {mean, variance, sqrt(variance)};
}

}  // namespace

Moments moments_of(Op x, const Dims& axes, double correction, Extremes extremes) {
  const auto count = static_cast<double>(product(pick(x.dims(), axes)));
  const double freedom = std::max(count - correction, 0.0);
  if (is_for_kernels(x)) return moments_by_kernel(x, axes, freedom);
  if (extremes == Extremes::kMayOverflow || real_of(x.dtype()) != DType::kF32)
    return plain_moments(x, axes, freedom);
  // Powers of two, which change no digit.
  const Op largest = keep_axes(max_of(abs(x), axes), axes);
  const Op one = x.builder().real(1, DType::kF32);
  const Op unit = opaque(select(largest > 0x1p40, 0x1p88, select(largest < 0x1p-30, 0x1p-88, one)));
  const Moments small = plain_moments(x / convert(unit, x.dtype()), axes, freedom);
  return {small.mean * convert(unit, x.dtype()), small.variance * unit * unit,
          small.deviation * unit};
}

Op by_channel(Op x, const Dims& axes) {
  const Dims kept = other_axes(x.rank(), axes);
  if (kept.empty() || kept.back() - kept[0] + 1 != std::ssize(kept)) return {};
  const int64_t samples = product(pick(x.dims(), range(0, kept[0])));
  const int64_t places = product(pick(x.dims(), range(kept.back() + 1, x.rank())));
  return reshape(x, {samples, product(pick(x.dims(), kept)), places});
}

}  // namespace torch_pjrt::ops
