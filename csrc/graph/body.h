#pragma once

#include "graph/graph.h"

namespace torch_pjrt::graph {

// A captured graph, as the body of a template.
struct Body {
  // An input is one of the template's operands, or one of its scalars.
  struct Source {
    size_t position;
    std::optional<DType> scalar_dtype;
  };

  hlo::Ops emit(Emission& emission, const hlo::Ops& operands, const hlo::Ops& scalars) const;
  void abandon(const std::string& reason) const;

  Graph graph;
  std::vector<Source> sources;
  std::vector<Ref> outputs;
  // Where the keys of the draws start among the template's scalars.
  size_t first_key = 0;
};

}  // namespace torch_pjrt::graph
