// torch.roll. PyTorch would slice at the shift, and so make a new program for each.
#include <ATen/ATen.h>
#include <ATen/ops/roll_native.h>
#include <torch/library.h>

#include "dispatch/lowered_op.h"

namespace torch_pjrt::composite {
namespace {

at::Tensor roll(const at::Tensor& self, at::IntArrayRef shifts, at::IntArrayRef dims) {
  // That comes back here for each dimension.
  if (dims.size() != 1 || shifts.size() != 1 || self.numel() == 0 || self.dim() == 0)
    return at::native::roll(self, shifts, dims);
  static auto* const kernel = new dispatch::LoweredOp(
      c10::Dispatcher::singleton().findSchemaOrThrow("torch_pjrt::roll", ""),
      &ops::lowerings().entries().at("torch_pjrt::roll"));
  const int64_t size = self.size(dims[0]);
  torch::jit::Stack stack = {self, (shifts[0] % size + size) % size,
                             c10::maybe_wrap_dim(dims[0], self.dim())};
  kernel->record(stack);
  return stack[0].toTensor();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_pjrt, library) {
  library.def("roll(Tensor self, Scalar shift, int dim) -> Tensor",
              [](const at::Tensor& self, const at::Scalar& shift, int64_t dim) {
                return self.roll(shift.toLong(), dim);
              });
}

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("roll", TORCH_FN(composite::roll)); }

}  // namespace torch_pjrt::composite
