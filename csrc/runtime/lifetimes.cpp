#include "runtime/lifetimes.h"

#include <algorithm>
#include <utility>

namespace torch_pjrt::runtime {

Lifetimes::Lifetimes(const ir::Computation& computation)
    : inputs_(computation.inputs.size()),
      ends_(inputs_ + computation.graph.result_count),
      is_shared_(ends_.size()) {
  const ir::Graph& graph = computation.graph;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (ir::Ref ref : graph.operands_of(graph.nodes[i]))
      is_shared_[index_of(ref)] = std::exchange(ends_[index_of(ref)], i + 1) != 0;
  }
  for (const ir::Computation::Output& output : computation.outputs)
    ends_[index_of(output.ref)] = kForEver;
}

int64_t bytes_to_interpret(const ir::Computation& computation) {
  const ir::Graph& graph = computation.graph;
  const Lifetimes lifetimes(computation);
  // Those of the values that the run may still free.
  std::vector<int64_t> bytes;
  bytes.reserve(lifetimes.size());
  int64_t growth = 0;
  for (ir::Ref i = 0; i < std::ssize(computation.inputs); ++i) {
    const auto& [type, donated_to, sharding] = computation.inputs[i];
    bytes.push_back(donated_to ? type.bytes() : 0);
    if (lifetimes.is_dead_at(~i, 0)) growth -= std::exchange(bytes.back(), 0);
  }
  int64_t peak = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const ir::Node& node = graph.nodes[i];
    const auto freed = [&](ir::Ref ref) {
      return lifetimes.is_dead_at(ref, i + 1) ? std::exchange(bytes[lifetimes.index_of(ref)], 0)
                                              : 0;
    };
    int64_t made = 0;
    for (const ir::Geometry& result : node.primitive->results)
      made += bytes.emplace_back(result.stored.bytes());
    int64_t spare = 0;
    for (ir::Ref ref : graph.operands_of(node)) spare += freed(ref);
    peak = std::max(peak,
                    growth + made - (node.primitive->works_in_place ? std::min(spare, made) : 0));
    growth += made - spare;
    for (ir::Ref ref = node.first_result; ref < node.end_result(); ++ref) growth -= freed(ref);
  }
  return peak;
}

}  // namespace torch_pjrt::runtime
