#include "graph/body.h"

#include "hlo/elementwise.h"

namespace torch_pjrt::graph {

hlo::Ops Body::emit(Emission& emission, const hlo::Ops& operands, const hlo::Ops& scalars) const {
  hlo::Ops inputs;
  for (const auto& [position, dtype] : sources) {
    inputs.push_back(dtype ? convert(scalars[position], *dtype) : operands[position]);
  }
  const auto scalar_at = [&](size_t position) {
    const Scalar& scalar = graph.scalars[position];
    return scalar.family == kRandomDraw ? scalars[first_key + scalar.bits]
                                        : constant_of(emission.builder, scalar);
  };
  return graph.emit(emission, inputs, scalar_at, outputs);
}

void Body::abandon(const std::string& reason) const {
  for (const Node& node : graph.nodes) {
    if (node.pattern->abandon) node.pattern->abandon(reason);
  }
}

}  // namespace torch_pjrt::graph
