// The primitives that the graph records by itself, to move bytes and put storages together.
#pragma once

#include "ir/primitive.h"

namespace torch_pjrt::ir {

// () -> zeros.
PrimitivePtr zeros_primitive(const Type& type);
// (whole, update in the view's stored order), offset -> whole.
PrimitivePtr update_primitive(const Type& whole, const Geometry& view);
// (pieces...) -> their bytes, end to end.
PrimitivePtr join_primitive(const std::vector<Type>& pieces);
// (array) -> the same array, which may lie otherwise.
PrimitivePtr copy_primitive(const Geometry& from, const Geometry& to);
// (), number -> that number.
PrimitivePtr scalar_primitive(DType dtype);
// (whole) -> whole, but not before the node ahead of it has run, and without XLA knowing that they
// are equal. On the CPU that takes a call of a FFI function, which does nothing.
PrimitivePtr fence_primitive(const Type& whole);
constexpr const char* kFenceFunction = "torch_pjrt.fence";

}  // namespace torch_pjrt::ir
