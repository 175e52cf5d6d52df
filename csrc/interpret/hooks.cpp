#include "interpret/hooks.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include "base/text.h"
#include "cpu/aten.h"
#include "interpret/parallel.h"
#include "interpret/tensors.h"

namespace torch_pjrt::interpret {
namespace {

// The thread may be the user's, in the middle of an op, and under any mode.
class EvaluationScope final : public c10::WarningHandler {
 public:
  EvaluationScope() {
    // OpenMP keeps the number for each thread, and torch.set_num_threads changes only the caller's.
    at::init_num_threads();
  }

  EvaluationScope(const EvaluationScope&) = delete;
  EvaluationScope& operator=(const EvaluationScope&) = delete;
  ~EvaluationScope() override { release_threads_of_autograd(); }

  // Whatever there was to say was said when the op was recorded.
  void process(const c10::Warning& /*warning*/) override {}

 private:
  c10::InferenceMode inference_;
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard unprofiled_;
  c10::WarningUtils::WarningHandlerGuard quiet_{this};
};

double largest_finite(const at::Tensor& x) {
  const at::Tensor sizes = x.abs().to(at::kDouble);
  return sizes.masked_fill(~sizes.isfinite(), 0).max().item<double>();
}

// What rounding may do, as a share of the largest number that is involved.
double tolerance_of(DType dtype) {
  if (is_half(dtype)) return 0.05;
  return real_of(dtype) == DType::kF32 ? 1e-3 : 1e-8;
}

std::optional<std::string> compare(const ir::Evaluation& call,
                                   std::span<std::byte* const> compiled) {
  double operand_size = 0;
  double tolerance = 0;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const DType dtype = call.operand_geometries[i].dtype;
    if (!is_inexact(dtype)) continue;
    operand_size = std::max(operand_size, largest_finite(operand_tensor(call, i)));
    tolerance = std::max(tolerance, tolerance_of(dtype));
  }
  for (size_t i = 0; i < compiled.size(); ++i) {
    const ir::Geometry& result = call.result_geometries[i];
    const at::Tensor ours = stored_tensor_at(call.results[i].data(), result).flatten();
    const at::Tensor theirs = stored_tensor_at(compiled[i], result).flatten();
    // Later integers are positions, of which either executor may choose any among equals.
    if (i > 0 && !is_inexact(result.dtype)) continue;
    at::Tensor differs = ours != theirs;
    if (is_inexact(result.dtype)) {
      // A result that has cancelled out is still as uncertain as its terms.
      const double size = std::max({largest_finite(ours), operand_size / 10, 1e-30});
      differs = ~at::isclose(theirs, ours, 0,
                             size * std::max(tolerance, tolerance_of(result.dtype)), true);
    }
    const at::Tensor places = differs.nonzero();
    if (places.numel() == 0) continue;
    const auto first = places[0].item<int64_t>();
    return str_cat(places.numel(), " of the ", ours.numel(), " elements of result ", i,
                   " differ. Element ", first, " is ", theirs[first].item(), " when compiled, and ",
                   ours[first].item(), " when interpreted");
  }
  return std::nullopt;
}

}  // namespace

runtime::InterpreterHooks hooks() {
  return {[] { return std::make_shared<EvaluationScope>(); }, cpu::release_openmp_threads, compare};
}

}  // namespace torch_pjrt::interpret
