#include "ir/graph.h"

#include <algorithm>
#include <utility>

namespace torch_pjrt::ir {

Ref Graph::append(PrimitivePtr primitive, std::span<const Ref> node_operands,
                  std::span<const Scalar> node_scalars, const Site* site) {
  nodes.push_back({std::move(primitive), static_cast<uint32_t>(operands.size()),
                   static_cast<uint32_t>(scalars.size()),
                   static_cast<uint32_t>(node_scalars.size()), result_count, site});
  operands.insert(operands.end(), node_operands.begin(), node_operands.end());
  scalars.insert(scalars.end(), node_scalars.begin(), node_scalars.end());
  return std::exchange(result_count, nodes.back().end_result());
}

size_t Graph::maker_of(Ref ref) const {
  return std::ranges::upper_bound(nodes, ref, {}, &Node::first_result) - nodes.begin() - 1;
}

const Type& Graph::result(Ref ref) const {
  const Node& node = nodes[maker_of(ref)];
  return node.primitive->results[ref - node.first_result].stored;
}

void Graph::mark_live(std::span<const Ref> outputs, std::vector<bool>& live) const {
  std::vector<bool> needed(result_count);
  for (Ref ref : outputs) {
    if (!is_input(ref)) needed[ref] = true;
  }
  for (size_t i = nodes.size(); i-- > 0;) {
    const Node& node = nodes[i];
    for (Ref ref = node.first_result; ref < node.end_result(); ++ref)
      live[i] = live[i] || needed[ref];
    if (!live[i]) continue;
    for (Ref ref : operands_of(node)) {
      if (!is_input(ref)) needed[ref] = true;
    }
  }
}

std::vector<bool> Graph::effects() const {
  std::vector<bool> found;
  for (const Node& node : nodes) found.push_back(node.primitive->has_effect());
  return found;
}

}  // namespace torch_pjrt::ir
