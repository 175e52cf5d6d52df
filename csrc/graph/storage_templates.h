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

}  // namespace torch_pjrt::graph
