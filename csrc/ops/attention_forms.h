// Attention where there is no tuned kernel: a loop in plain StableHLO, and cuDNN's call.
#pragma once

#include "ops/call.h"

namespace torch_pjrt::ops {

// The axes of [batch, head, position, feature].
constexpr int64_t kPosition = 2;
constexpr int64_t kFeature = 3;

// Queries, keys and values have as many heads, and the type in which they are multiplied.
struct Attention {
  Op query;
  Op key;
  Op value;
  // Absent, or added to the scores.
  Op mask;
  double scale;
  bool is_causal;
  double dropout = 0;
  Op random_key;
};

// What the backward pass has beside that.
struct Attended {
  Op out;
  Op logsumexp;
  Op grad;
};

// The output, and each row's logsumexp. A row whose keys are all masked gives zeros, not NaN.
Ops attend_in_blocks(const Attention& attention);
// Those of the queries, keys and values.
Ops gradients_in_blocks(const Attention& attention, const Attended& attended);

// True only if cuDNN has been seen, on this device, to agree with the loop for such arrays.
bool suits_cudnn(const Attention& attention);
Ops attend_by_cudnn(const Attention& attention);
Ops gradients_by_cudnn(const Attention& attention, const Attended& attended);

}  // namespace torch_pjrt::ops
