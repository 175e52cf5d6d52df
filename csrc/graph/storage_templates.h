// The templates that a tape records by itself, to put storages together. Their results are flat.
#pragma once

#include "graph/template.h"

namespace torch_pjrt::graph {

// () -> zeros.
TemplatePtr zeros_template(const Type& type);
// (whole, update in the view's stored order), offset -> whole.
TemplatePtr update_template(const Type& whole, const Geometry& view);
// (pieces...) -> their bytes, end to end.
TemplatePtr join_template(const std::vector<Type>& pieces);
// (whole) -> whole, but not before the node ahead of it has run, and without XLA knowing that they
// are equal. On the CPU that takes a call of a host function, which does nothing.
TemplatePtr fence_template(const Type& whole);
constexpr const char* kFenceFunction = "torch_pjrt.fence";

}  // namespace torch_pjrt::graph
