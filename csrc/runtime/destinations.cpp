#include "runtime/destinations.h"

#include <utility>

namespace torch_pjrt::runtime {

std::vector<Destination> plan_destinations(const ir::Computation& computation,
                                           const Lifetimes& lifetimes,
                                           std::span<const NodeRange> compiled) {
  const ir::Graph& graph = computation.graph;
  std::vector<Destination> destinations(graph.result_count);
  for (ir::Ref i = 0; i < std::ssize(computation.inputs); ++i) {
    if (const std::optional<size_t> output = computation.inputs[i].donated_to)
      destinations[computation.outputs[*output].ref].donor = ~i;
  }
  std::vector<const Type*> types;
  types.reserve(graph.result_count);
  for (const ir::Node& node : graph.nodes) {
    for (const ir::Geometry& result : node.primitive->results) types.push_back(&result.stored);
  }
  for (size_t position = graph.nodes.size(); position-- > 0;) {
    while (!compiled.empty() && compiled.back().begin > position)
      compiled = compiled.first(compiled.size() - 1);
    const ir::Node& node = graph.nodes[position];
    const ir::Primitive& primitive = *node.primitive;
    if (primitive.results.empty() || (!compiled.empty() && position < compiled.back().end))
      continue;
    Destination& own = destinations[node.first_result];
    const bool is_collective = primitive.has_effect() && primitive.works_in_place;
    const bool passes_donor_on = (is_collective || primitive.is_join) && own.donor != ir::kNoRef;
    // As when DDP scales a gradient. Its result then takes the operand's memory.
    const bool passes_place_on = own.joined != ir::kNoRef && primitive.works_in_place &&
                                 !is_collective && primitive.operands.size() == 1 &&
                                 primitive.results.size() == 1 &&
                                 primitive.operands[0].lies_like(primitive.results[0]);
    if (!passes_donor_on && !passes_place_on) continue;
    int64_t place = 0;
    for (size_t i = 0; i < primitive.operands.size(); place += primitive.operands[i++].extent) {
      const ir::Ref ref = graph.operands_of(node)[i];
      if (ir::is_input(ref) || !lifetimes.is_read_once(ref) ||
          types[ref]->bytes() != primitive.operands[i].extent)
        continue;
      if (passes_place_on) {
        if (types[ref]->dtype == primitive.results[0].dtype)
          destinations[ref] = std::exchange(own, {});
      } else if (is_collective) {
        destinations[ref].donor = own.donor;
      } else if (place % size_of(types[ref]->dtype) == 0) {
        destinations[ref] = {.joined = node.first_result, .place = place};
      }
    }
  }
  return destinations;
}

}  // namespace torch_pjrt::runtime
