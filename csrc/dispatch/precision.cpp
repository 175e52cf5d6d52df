#include "dispatch/precision.h"

#include <ATen/Context.h>

#include <atomic>

namespace torch_pjrt::dispatch {
namespace {

std::atomic<std::optional<hlo::Precision>> chosen_precision;

}  // namespace

hlo::Precision precision_for(bool is_convolution) {
  if (const std::optional<hlo::Precision> chosen = chosen_precision) return *chosen;
  const auto flag_of = [&](at::Float32Backend backend) {
    return at::globalContext().float32Precision(
        backend, is_convolution ? at::Float32Op::CONV : at::Float32Op::MATMUL);
  };
  if (flag_of(at::Float32Backend::CUDA) != at::Float32Precision::TF32)
    return hlo::Precision::kHighest;
  // Only oneDNN's flag tells set_float32_matmul_precision("medium") from "high".
  return flag_of(at::Float32Backend::MKLDNN) == at::Float32Precision::BF16
             ? hlo::Precision::kDefault
             : hlo::Precision::kHigh;
}

void override_precision(std::optional<hlo::Precision> precision) { chosen_precision = precision; }

}  // namespace torch_pjrt::dispatch
