#include "compile/scalar_plan.h"

#include <map>
#include <tuple>

namespace torch_pjrt::compile {
namespace {

// Marks the offsets with which an unrolled loop walks through a sequence. As constants they would
// make every iteration a stage of its own.
std::vector<bool> loop_offsets(const ir::Graph& graph) {
  constexpr size_t kFewestIterations = 48;
  std::map<std::pair<int64_t, ir::Ref>, std::vector<size_t>> reads;
  for (const ir::Node& node : graph.nodes) {
    const std::span<const ir::Ref> operands = graph.operands_of(node);
    const size_t first = graph.scalars_of(node).data() - graph.scalars.data();
    for (size_t i = 0; i < operands.size(); ++i) {
      if (graph.scalars[first + i].bits != 0)
        reads[{node.primitive->id, operands[i]}].push_back(first + i);
    }
  }
  std::vector<bool> is_in_loop(graph.scalars.size());
  for (const auto& [reader, positions] : reads) {
    if (positions.size() < kFewestIterations ||
        graph.scalars[positions[0]].bits == graph.scalars[positions.back()].bits) {
      continue;
    }
    for (const size_t position : positions) is_in_loop[position] = true;
  }
  return is_in_loop;
}

}  // namespace

ScalarPlan::ScalarPlan(const ir::Graph& graph, const ScalarPlan* earlier) {
  const std::vector<ir::Scalar>& scalars = graph.scalars;
  const std::vector<bool> is_in_loop = loop_offsets(graph);
  // Relatives share a parameter if they are equal now and were treated alike before.
  using Kinship = std::tuple<uint32_t, DType, int64_t, std::optional<uint32_t>, int64_t>;
  std::map<Kinship, size_t> shared;
  for (size_t i = 0; i < scalars.size(); ++i) {
    const ir::Scalar& scalar = scalars[i];
    const Use before = earlier != nullptr ? earlier->uses_[i] : Use{.constant = scalar.bits};
    if (!scalar.varies && !is_in_loop[i] && !before.parameter && before.constant == scalar.bits) {
      uses_.push_back(before);
      continue;
    }
    size_t parameter = sources_.size();
    if (scalar.family != 0) {
      const Kinship kin{scalar.family, scalar.dtype, scalar.bits, before.parameter,
                        before.constant};
      parameter = shared.try_emplace(kin, parameter).first->second;
    }
    if (parameter == sources_.size()) sources_.push_back(i);
    uses_.push_back({.parameter = parameter});
  }
}

bool ScalarPlan::fits(const std::vector<ir::Scalar>& scalars) const {
  for (size_t i = 0; i < scalars.size(); ++i) {
    const auto& [parameter, constant] = uses_[i];
    if (scalars[i].bits != (parameter ? scalars[sources_[*parameter]].bits : constant))
      return false;
  }
  return true;
}

ir::Computation ScalarPlan::bind(ir::Computation computation) const {
  std::vector<ir::Scalar>& scalars = computation.graph.scalars;
  for (size_t i = 0; i < scalars.size(); ++i) scalars[i].parameter = uses_[i].parameter;
  for (size_t source : sources_) computation.parameters.push_back(scalars[source].dtype);
  return computation;
}

std::vector<ir::Scalar> ScalarPlan::arguments(const std::vector<ir::Scalar>& scalars) const {
  std::vector<ir::Scalar> values;
  values.reserve(sources_.size());
  for (size_t source : sources_) values.push_back(scalars[source]);
  return values;
}

}  // namespace torch_pjrt::compile
