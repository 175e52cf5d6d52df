// Means and variances that are exact for constant data, for `var`, `std` and the norms.
#pragma once

#include "ops/call.h"

namespace torch_pjrt::ops {

// Each keeps its reduced axes, for broadcasting.
struct Moments {
  Op mean;
  Op variance;
  // It may be finite where the variance is not.
  Op deviation;
};

// Whether data whose squares leave the range must have its right deviation even where that takes
// another pass over it. PyTorch's own norms do not.
enum class Extremes : uint8_t { kMayOverflow, kRescaled };

// The sum of squares is divided by the count less `correction`.
Moments moments_of(Op x, const Dims& axes, double correction, Extremes extremes);

// The array as [sample, channel, place], if `axes` are the first and the last of these.
Op by_channel(Op x, const Dims& axes);

}  // namespace torch_pjrt::ops
