// ctc_loss. ATen's op takes the lengths as numbers, which would make a new program of each batch.
#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

#include "dispatch/fallback.h"
#include "dispatch/lowered_op.h"

namespace torch_pjrt::composite {
namespace {

using at::Tensor;

// The arguments that all forms of the op have, from `log_probs` on.
struct CtcBatch {
  CtcBatch(c10::ArrayRef<c10::IValue> values, int64_t blank)
      : log_probs(values[0].toTensor()),
        targets(values[1].toTensor()),
        input_lengths(lengths_of(values[2])),
        target_lengths(lengths_of(values[3])),
        blank(blank) {}

  static Dims lengths_of(const c10::IValue& value) {
    if (!value.isTensor()) return value.toIntVector();
    if (!at::isIntegralType(value.toTensor().scalar_type(), false)) return {};
    const Tensor host = value.toTensor().to(at::kCPU, at::kLong).contiguous();
    return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
  }

  // Whatever else, including what is wrong, is for the CPU.
  bool is_usual() const {
    const auto fit = [&](const Dims& lengths, int64_t most) {
      return std::ssize(lengths) == log_probs.size(1) && std::ranges::min(lengths) >= 0 &&
             std::ranges::max(lengths) <= most;
    };
    const bool has_types =
        (log_probs.scalar_type() == at::kFloat || log_probs.scalar_type() == at::kDouble) &&
        (targets.scalar_type() == at::kLong || targets.scalar_type() == at::kInt);
    if (!has_types || !log_probs.is_xla() || log_probs.dim() != 3 || log_probs.numel() == 0 ||
        targets.numel() == 0 || blank < 0 || blank >= log_probs.size(2) ||
        !fit(input_lengths, log_probs.size(0)) || (targets.dim() != 1 && targets.dim() != 2) ||
        !fit(target_lengths, targets.size(-1))) {
      return false;
    }
    return targets.size(0) == (targets.dim() == 2
                                   ? log_probs.size(1)
                                   : std::reduce(target_lengths.begin(), target_lengths.end()));
  }

  // As our own ops take them: the targets have a row each, filled up with blanks.
  torch::jit::Stack padded() const {
    const auto uploaded = [&](const Dims& numbers) {
      return at::tensor(numbers, at::kLong).to(log_probs.device());
    };
    const Tensor lengths = uploaded(target_lengths);
    const int64_t width = targets.dim() == 2 ? targets.size(1) : std::ranges::max(target_lengths);
    const Tensor steps = at::arange(width, lengths.options());
    const Tensor is_inside = steps < lengths.unsqueeze(1);
    Tensor rows = targets.to(log_probs.device(), at::kLong);
    if (rows.dim() == 1)
      rows = rows.take(((lengths.cumsum(0) - lengths).unsqueeze(1) + steps) * is_inside);
    return {log_probs, at::where(is_inside, rows, blank), uploaded(input_lengths), lengths, blank};
  }

  Tensor log_probs;
  Tensor targets;
  Dims input_lengths;
  Dims target_lengths;
  int64_t blank;
};

template <bool kBackward>
void run_ctc(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  const CtcBatch batch(values.slice(kBackward ? 1 : 0), values[values.size() - 2].toInt());
  if (!batch.is_usual()) return dispatch::fall_back(op, stack);
  const char* const name = kBackward ? "torch_pjrt::ctc_loss_backward" : "torch_pjrt::ctc_loss";
  static auto* const kernel =
      new dispatch::LoweredOp(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""),
                              &ops::lowerings().entries().at(name));
  torch::jit::Stack own = batch.padded();
  if (kBackward) own.insert(own.end(), {values[0], values[5], values[6], values.back()});
  kernel->record(own);
  torch::jit::drop(*stack, values.size());
  stack->insert(stack->end(), own.begin(), own.end());
}

// ATen's kernels trust the labels.
void check_labels(const Tensor& log_probs, const Tensor& targets) {
  TORCH_CHECK_INDEX(targets.ge(0).logical_and(targets.lt(log_probs.size(2))).all().item<bool>(),
                    "ctc_loss: a label is out of range");
}

std::tuple<Tensor, Tensor> ctc_on_cpu(const Tensor& log_probs, const Tensor& targets,
                                      const Tensor& input_lengths, const Tensor& target_lengths,
                                      int64_t blank) {
  check_labels(log_probs, targets);
  const auto [loss, alpha] =
      at::_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank);
  return {loss, at::constant_pad_nd(alpha, {0, 2 * targets.size(1) + 1 - alpha.size(2)})};
}

Tensor ctc_backward_on_cpu(const Tensor& log_probs, const Tensor& targets,
                           const Tensor& input_lengths, const Tensor& target_lengths, int64_t blank,
                           const Tensor& grad, const Tensor& loss, const Tensor& log_alpha,
                           bool zero_infinity) {
  check_labels(log_probs, targets);
  return at::_ctc_loss_backward(grad, log_probs, targets, input_lengths, target_lengths, loss,
                                log_alpha, blank, zero_infinity);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_pjrt, library) {
  const std::string batch =
      "(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank";
  library.def(("ctc_loss" + batch + ") -> (Tensor, Tensor)").c_str(), TORCH_FN(ctc_on_cpu));
  library.def(("ctc_loss_backward" + batch +
               ", Tensor grad, Tensor loss, Tensor log_alpha, bool zero_infinity) -> Tensor")
                  .c_str(),
              TORCH_FN(ctc_backward_on_cpu));
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  using torch::CppFunction;
  for (const std::string overload : {"", ".Tensor"}) {
    library.impl(("_ctc_loss" + overload).c_str(),
                 CppFunction::makeFromBoxedFunction<&run_ctc<false>>());
    library.impl(("_ctc_loss_backward" + overload).c_str(),
                 CppFunction::makeFromBoxedFunction<&run_ctc<true>>());
  }
}

}  // namespace torch_pjrt::composite
