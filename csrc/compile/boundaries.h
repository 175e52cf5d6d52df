// Chooses where a long graph is divided into stages.
//
// Compiling is what a boundary saves, and traffic through memory is what it costs. So the graph is
// searched for its best repeat, such as the layers of a model, and every period of that is divided
// in the same way: those stages have the same text, and are compiled once. What lies before and
// after is searched again. A stretch without a repeat is divided wherever least data crosses.
#pragma once

#include "ir/graph.h"

namespace torch_pjrt::compile {

// Returns the position after the last node of each stage, in order. A stage has about `longest`
// nodes at most, unless dividing it could deadlock its collectives. A standalone node is a stage.
// A short graph is also divided at `wanted`, unless that is zero.
std::vector<size_t> choose_boundaries(const ir::Graph& graph, size_t longest, size_t wanted);

}  // namespace torch_pjrt::compile
