#pragma once

#include <span>
#include <vector>

#include "graph/template.h"
#include "graph/value.h"

namespace torch_pjrt::graph {

// One use of a template. Its scalars are its operands' offsets, then the template's own.
struct Node {
  TemplatePtr pattern;
  uint32_t first_operand;
  uint32_t first_scalar;
  uint32_t scalar_count;
  Ref first_result;
  const Site* site;

  Ref end_result() const { return first_result + static_cast<Ref>(pattern->results.size()); }
};

// Nodes in the order they were recorded, with their operands and scalars in shared pools.
struct Graph {
  // Returns the node's first result.
  Ref append(TemplatePtr pattern, std::span<const Ref> node_operands,
             std::span<const Scalar> node_scalars, const Site* site);

  std::span<const Ref> operands_of(const Node& node) const {
    return std::span(operands).subspan(node.first_operand, node.pattern->operands.size());
  }
  std::span<const Scalar> scalars_of(const Node& node) const {
    return std::span(scalars).subspan(node.first_scalar, node.scalar_count);
  }

  // The position of the node that makes a result, and the array in which that is stored.
  size_t maker_of(Ref ref) const;
  const Type& result(Ref ref) const;
  // Adds the nodes that feed an output or a node that is already live.
  void mark_live(std::span<const Ref> outputs, std::vector<bool>& live) const;

  // Writes every node, given a value for each input and a way to get each scalar of the pool.
  hlo::Ops emit(Emission& emission, const hlo::Ops& inputs,
                const std::function<hlo::Op(size_t)>& scalar_at,
                const std::vector<Ref>& outputs) const;

  std::vector<Node> nodes;
  std::vector<Ref> operands;
  std::vector<Scalar> scalars;
  Ref result_count = 0;
};

hlo::Op constant_of(hlo::Builder& builder, const Scalar& scalar);

}  // namespace torch_pjrt::graph
