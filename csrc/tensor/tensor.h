// An xla tensor is an ordinary TensorImpl. Its storage's DataPtr has a trace::Storage in its
// context, and an address that is unique to the storage and never dereferenced.
#pragma once

#include <ATen/core/Tensor.h>

#include "ir/geometry.h"
#include "tensor/growing_sequence.h"
#include "tensor/guard.h"
#include "trace/storage.h"

namespace torch_pjrt::tensor {

constexpr c10::DispatchKeySet kXlaKeys(c10::DispatchKey::XLA);

c10::Allocator* allocator();

// Throws for a dtype that no xla device has.
DType to_dtype(c10::ScalarType type);
// Throws for one that this plugin lacks.
void check_supported(DType dtype);
c10::ScalarType to_scalar_type(DType dtype);

ir::Geometry geometry_of(const at::Tensor& tensor);
void append_geometry(CacheKey& key, const at::Tensor& tensor);
trace::Storage& storage_in(const c10::Storage& storage);
trace::Storage& storage_of(const at::Tensor& tensor);
GrowingSequence& sequence_of(const at::Tensor& tensor);
// These two check that `view`, at that offset, lies within the storage.
trace::Place place_in(const c10::Storage& storage, int64_t offset, const ir::Geometry& view);
trace::Place place_of(const at::Tensor& tensor, const ir::Geometry& view);

// What is new has not been written yet.
c10::Storage new_storage(int64_t bytes);
at::Tensor new_tensor(const ir::Geometry& geometry);
at::Tensor tensor_over(c10::Storage storage, const ir::Geometry& geometry);
// Grows the storage if need be, keeping its contents.
void set_geometry(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace torch_pjrt::tensor
