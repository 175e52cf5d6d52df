// Fourier transforms, an axis at a time.
#include <cmath>

#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

Op along_axis(Op x, int64_t axis, std::string_view kind, int64_t length) {
  const Dims order = joined(other_axes(x.rank(), {axis}), {axis});
  return transpose(hlo::fft(transpose(x, order), kind, length), inverse_permutation(order));
}

Op along_each(Op x, const Dims& axes, std::string_view kind) {
  for (int64_t axis : axes) x = along_axis(x, axis, kind, x.dim(axis));
  return x;
}

// PyTorch divides by the length to the power of 0, 1/2 or 1. XLA's inverses have divided once.
Op normalized(const Call& call, Op x, const Dims& signal, bool inverse) {
  const auto length = static_cast<double>(product(pick(signal, call.integers("dim"))));
  const double power = (inverse ? 1 : 0) - call.number("normalization") / 2;
  return power == 0 ? x : x * std::pow(length, power);
}

Op complex_to_complex(Call& call) {
  const Op x = call.tensor("self");
  const bool inverse = !call.flag("forward");
  return normalized(call, along_each(x, call.integers("dim"), inverse ? "IFFT" : "FFT"), x.dims(),
                    inverse);
}

Op real_to_complex(Call& call) {
  const Op x = call.tensor("self");
  Dims axes = call.integers("dim");
  Op spectrum = convert(x, call.result().dtype);
  if (call.flag("onesided")) {
    spectrum = along_axis(x, axes.back(), "RFFT", x.dim(axes.back()));
    axes.pop_back();
  }
  return normalized(call, along_each(spectrum, axes, "FFT"), x.dims(), false);
}

Op complex_to_real(Call& call) {
  Dims axes = call.integers("dim");
  const int64_t last = axes.back();
  axes.pop_back();
  const int64_t length = call.integer("last_dim_size");
  const Op half =
      along_each(slice_axis(call.tensor("self"), last, 0, length / 2 + 1), axes, "IFFT");
  return normalized(call, along_axis(half, last, "IRFFT", length), call.result().dims, true);
}

}  // namespace

void add_fourier(Table& table) {
  const Traits complex{.complex = true, .derives_sizes = true};
  table.add("_fft_c2c", complex_to_complex, complex);
  table.add("_fft_r2c", real_to_complex, complex);
  table.add("_fft_c2r", complex_to_real, complex);
}

}  // namespace torch_pjrt::ops
