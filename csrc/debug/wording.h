// Phrases that the reports share.
#pragma once

#include <string>

#include "ir/graph.h"

namespace torch_pjrt::debug {

// The node that computes a result.
const ir::Node& producer_of(const ir::Graph& graph, ir::Ref result);
// "aten::add at train.py:12".
std::string op_and_site(const ir::Node& node);
std::string text_of(const ir::Scalar& scalar);
// "1 op", "2 ops".
std::string counted(size_t count, std::string_view noun);

}  // namespace torch_pjrt::debug
