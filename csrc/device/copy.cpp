// The kernels behind Tensor.copy_, Tensor.to, Tensor.clone and Tensor.item.
#include <ATen/ATen.h>
#include <torch/library.h>

#include "device/lowered_op.h"
#include "device/tensor.h"
#include "device/transfer.h"
#include "graph/runtime.h"

namespace torch_pjrt::device {
namespace {

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

bool can_share(const at::Tensor& to, const at::Tensor& from) {
  Words to_geometry;
  Words from_geometry;
  append_geometry(to_geometry, to);
  append_geometry(from_geometry, from);
  return to_geometry == from_geometry && fills_storage(to) && fills_storage(from);
}

void record_copy(const at::Tensor& to, const at::Tensor& from) {
  static auto* const copy =
      new LoweredOp(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", ""),
                    ops::lowerings().entries().at("copy_"));
  torch::jit::Stack stack = {to, from, false};
  copy->record(stack);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  if (!to.is_xla()) {
    to.copy_(to_host(from));
  } else if (from.is_xla() && can_share(to, from)) {
    graph::Runtime::get().tape().share(storage_of(to), storage_of(from));
  } else if (from.is_xla() || (from.is_cpu() && from.dim() == 0 && to.numel() > 1)) {
    record_copy(to, from);
  } else {
    write_from_host(to, from);
  }
  return to;
}

at::Scalar item(const at::Tensor& tensor) { return at::_local_scalar_dense(to_host(tensor)); }

// Module.to keeps a Parameter's identity, and so its ties, if its data can be swapped in place.
bool can_swap_data(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return (tensor.is_xla() || tensor.is_cpu()) && tensor.key_set().has(c10::DispatchKey::Dense);
  };
  return is_dense(self) && is_dense(from);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("_copy_from", TORCH_FN(copy_from));
  library.impl("_local_scalar_dense", TORCH_FN(item));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
}

}  // namespace torch_pjrt::device
