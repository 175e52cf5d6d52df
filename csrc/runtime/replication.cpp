#include "runtime/replication.h"

#include "compile/inlining.h"

namespace torch_pjrt::runtime {
namespace {

enum class Origin : uint8_t { kNeutral, kReplicated, kLocal };

template <typename OriginOf>
Origin origin_of_results(const ir::Graph& graph, const ir::Node& node, OriginOf origin_of) {
  const ir::Primitive& primitive = *node.primitive;
  if (primitive.has_peers())
    return primitive.operands.empty() ? Origin::kLocal : Origin::kReplicated;
  const bool may_mix =
      compile::is_elementwise(primitive) || (primitive.is_exact && primitive.works_in_place);
  Origin origin = Origin::kNeutral;
  for (size_t i = 0; i < primitive.operands.size(); ++i) {
    const Origin own = origin_of(graph.operands_of(node)[i]);
    if (own == Origin::kReplicated) {
      origin = own;
    } else if (primitive.operands[i].stored.numel() > 1 && (own == Origin::kLocal || !may_mix)) {
      return Origin::kLocal;
    }
  }
  return origin;
}

}  // namespace

Replication find_replication(const ir::Computation& computation, std::vector<bool> inputs) {
  Replication replication{std::move(inputs)};
  std::vector<Origin> results;
  const auto origin_of = [&](ir::Ref ref) {
    if (!ir::is_input(ref)) return results[ref];
    return replication.inputs[~ref] ? Origin::kReplicated : Origin::kNeutral;
  };
  for (const ir::Node& node : computation.graph.nodes) {
    const Origin origin = origin_of_results(computation.graph, node, origin_of);
    results.resize(node.end_result(), origin);
    replication.must_compile.push_back(origin == Origin::kReplicated && !node.primitive->is_exact &&
                                       !node.primitive->has_effect());
  }
  for (const ir::Computation::Output& output : computation.outputs)
    replication.outputs.push_back(origin_of(output.ref) == Origin::kReplicated);
  return replication;
}

}  // namespace torch_pjrt::runtime
