// The templates that the graph records by itself, to move bytes and put storages together.
#pragma once

#include "graph/template.h"

namespace torch_pjrt::graph {

// () -> zeros.
TemplatePtr zeros_template(const Type& type);
// (whole, update in the view's stored order), offset -> whole.
TemplatePtr update_template(const Type& whole, const Geometry& view);
// (pieces...) -> their bytes, end to end.
TemplatePtr join_template(const std::vector<Type>& pieces);
// (array) -> the same array, which may lie otherwise.
TemplatePtr copy_template(const Geometry& from, const Geometry& to);
// (), number -> that number.
TemplatePtr scalar_template(DType dtype);
// (whole) -> whole, but not before the node ahead of it has run, and without XLA knowing that they
// are equal. On the CPU that takes a call of a host function, which does nothing.
TemplatePtr fence_template(const Type& whole);
constexpr const char* kFenceFunction = "torch_pjrt.fence";

}  // namespace torch_pjrt::graph
