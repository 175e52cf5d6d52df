// How precise the user wants float32 products on an accelerator to be.
#pragma once

#include <optional>

#include "hlo/target.h"

namespace torch_pjrt::dispatch {

// It goes by PyTorch's flags for CUDA, which by default allow TF32 in convolutions alone.
hlo::Precision precision_for(bool is_convolution);
// PyTorch/XLA's setting, which wins over those flags.
void override_precision(std::optional<hlo::Precision> precision);

}  // namespace torch_pjrt::dispatch
