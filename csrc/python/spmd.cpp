// The part of torch_pjrt._C that divides tensors among devices. A sharding is a list of splits, one
// for each of the tensor's axes.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "capture/bodies.h"
#include "dispatch/lowered_op.h"
#include "ir/marks.h"
#include "python/bindings.h"
#include "runtime/runtime.h"
#include "tensor/tensor.h"

namespace py = pybind11;

namespace torch_pjrt::python {
namespace {

using runtime::Runtime;
using Splits = std::vector<Sharding::Split>;

Sharding sharding_for(const at::Tensor& tensor, const Splits& splits) {
  TORCH_CHECK(tensor.is_xla() && tensor.get_device() == 0,
              "expected a tensor on xla:0, which stands for all devices, got one on ",
              tensor.device());
  const int devices = Runtime::device_count();
  Sharding sharding(splits);
  const auto fits = [&](const Dims& split) {
    return split.empty() || (std::ssize(split) == devices && std::ranges::min(split) >= 0);
  };
  TORCH_CHECK_VALUE(std::ssize(splits) == tensor.dim() && std::ranges::all_of(splits, fits) &&
                        sharding.is_valid(),
                    "expected a sharding of ", tensor.dim(), " axes among ", devices, " devices");
  return sharding;
}

bool covers_storage(const at::Tensor& tensor, const ir::Geometry& view) {
  return view.dense && view.extent != 0 && view.extent == tensor::storage_of(tensor).bytes();
}

// Only a mark on a whole storage can last. One on a part of it is a hint for the present program.
void mark(const at::Tensor& tensor, const Splits& splits, bool lasts) {
  const Sharding sharding = sharding_for(tensor, splits);
  const DeviceScope scope(0);
  const ir::Geometry view = tensor::geometry_of(tensor);
  const int devices = Runtime::device_count();
  trace::Storage& storage = tensor::storage_of(tensor);
  if (covers_storage(tensor, view)) {
    Runtime::get().mark(storage,
                        ir::mark_primitive(ir::Geometry::contiguous(view.stored),
                                           sharding.transposed(view.stored_order), devices));
    if (!lasts) Runtime::get().tape().forget_mark(storage);
  } else if (view.extent != 0 && at::has_internal_overlap(tensor) != at::MemOverlap::Yes) {
    const trace::Place place = tensor::place_of(tensor, view);
    dispatch::record_node(ir::mark_primitive(view, sharding, devices), {&place, 1}, {},
                          {&place, 1});
  }
}

// The text, and the splits. Nothing if the storage has no sharding, or none that this view can
// show.
std::optional<std::pair<std::string, Splits>> sharding_of(const at::Tensor& tensor) {
  const DeviceScope scope = tensor::on_device_of(tensor);
  const ir::Geometry view = tensor::geometry_of(tensor);
  const std::optional<ShardedShape> stored = Runtime::get().sharding_of(tensor::storage_of(tensor));
  if (!stored || (stored->sharding.is_tiled() &&
                  (!covers_storage(tensor, view) || product(stored->dims) != tensor.numel())))
    return std::nullopt;
  const std::optional<Sharding> reshaped =
      stored->sharding.reshaped(stored->dims, view.stored.dims);
  if (!reshaped) return std::nullopt;
  const Sharding sharding = reshaped->transposed(inverse_permutation(view.stored_order));
  Splits splits;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) splits.push_back(sharding.split(axis));
  return std::pair(sharding.text(), splits);
}

// Copies of what the devices hold, padding included. The tensor must have a sharding.
std::vector<at::Tensor> shards_of(const at::Tensor& tensor) {
  const DeviceScope scope(0);
  Runtime& runtime = Runtime::get();
  const ir::Geometry view = tensor::geometry_of(tensor);
  const trace::Held value = runtime.computed(tensor::storage_of(tensor));
  const std::optional<Sharding> sharding =
      value && covers_storage(tensor, view)
          ? value->buffer.sharding().reshaped(value->type->dims, view.stored.dims)
          : std::nullopt;
  TORCH_CHECK(sharding && value->type->dtype == view.dtype,
              "this view of a tensor has no shards of its own");
  std::vector<at::Tensor> shards;
  for (int device = 0; device < Runtime::device_count(); ++device) {
    const at::Tensor shard =
        at::empty(sharding->shard_dims(view.stored.dims), tensor.options().device(at::kCPU));
    runtime.client().download_shard(value->buffer, *value->type, device,
                                    {static_cast<std::byte*>(shard.data_ptr()), shard.nbytes()});
    shards.push_back(shard.permute(inverse_permutation(view.stored_order)).contiguous());
  }
  return shards;
}

at::Tensor cross_manual_boundary(const at::Tensor& tensor, const Splits& splits, bool enters) {
  const Sharding sharding = sharding_for(tensor, splits);
  TORCH_CHECK_VALUE(!enters || sharding.divides(tensor.sizes().vec()),
                    "expected sizes that the devices divide, got ", tensor.sizes());
  const DeviceScope scope(0);
  if (Runtime::device_count() == 1) return tensor.clone();
  return capture::record_primitive({tensor}, [&](const std::vector<ir::Geometry>& given) {
    return (enters ? ir::to_shard_primitive : ir::from_shard_primitive)(given[0], sharding);
  })[0];
}

}  // namespace

void bind_spmd(py::module_& module) {
  module.def("set_spmd", Runtime::set_spmd);
  module.def("mark", mark, WithoutGil());
  module.def("sharding_of", sharding_of, WithoutGil());
  module.def("shards_of", shards_of, WithoutGil());
  module.def("cross_manual_boundary", cross_manual_boundary, WithoutGil());
}

}  // namespace torch_pjrt::python
