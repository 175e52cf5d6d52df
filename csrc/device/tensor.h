// An xla tensor is an ordinary TensorImpl. Its storage's DataPtr has a graph::Storage in its
// context, and an address that is unique to the storage and never dereferenced.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/devices.h"
#include "graph/geometry.h"
#include "graph/storage.h"

namespace torch_pjrt::device {

class Growth;

// The thread's current device, on which whatever is new is made.
inline c10::Device xla_device() {
  return {c10::DeviceType::XLA, static_cast<c10::DeviceIndex>(current_device)};
}

// Throws for a dtype that no xla device has.
DType to_dtype(c10::ScalarType type);
// Throws for one that this plugin lacks.
void check_supported(DType dtype);
c10::ScalarType to_scalar_type(DType dtype);

graph::Geometry geometry_of(const at::Tensor& tensor);
void append_geometry(Words& key, const at::Tensor& tensor);
graph::Storage& storage_in(const c10::Storage& storage);
graph::Storage& storage_of(const at::Tensor& tensor);
Growth& growth_of(const at::Tensor& tensor);
// Both check that `view`, at that offset, lies within the storage.
graph::Place place_in(const c10::Storage& storage, int64_t offset, const graph::Geometry& view);
graph::Place place_of(const at::Tensor& tensor, const graph::Geometry& view);

// What is new has not been written yet.
c10::Storage new_storage(int64_t bytes);
at::Tensor new_tensor(const graph::Geometry& geometry);
at::Tensor tensor_over(c10::Storage storage, const graph::Geometry& geometry);
// Grows the storage if need be, keeping its contents.
void set_geometry(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace torch_pjrt::device
