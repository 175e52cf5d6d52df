#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/program.h"

namespace torch_pjrt::debug {

// What made a program the program it is, without the buffers of the cut that it came from.
struct Outline {
  // `cut` is prepared.
  Outline(const graph::Cut& cut, graph::ScalarPlan plan);

  struct Input {
    Type type;
    std::optional<size_t> donated_to;
  };

  graph::Graph graph;
  graph::ScalarPlan plan;
  std::vector<Input> inputs;
  std::vector<graph::Ref> outputs;
};

// The node that computes a result.
const graph::Node& producer_of(const graph::Graph& graph, graph::Ref result);
// "aten::add at train.py:12".
std::string op_and_site(const graph::Node& node);
std::string text_of(const graph::Scalar& scalar);
// "1 op", "2 ops".
std::string counted(size_t count, std::string_view noun);

}  // namespace torch_pjrt::debug
