#pragma once

#include <limits>
#include <span>
#include <vector>

#include "base/site.h"
#include "ir/primitive.h"
#include "ir/scalar.h"

namespace torch_pjrt::ir {

// A value within a graph: result number n is n, and input number n is ~n.
using Ref = int32_t;
constexpr Ref kNoRef = std::numeric_limits<Ref>::min();
constexpr bool is_input(Ref ref) { return ref < 0; }

// One use of a primitive. Its scalars are its operands' offsets, then the primitive's own.
struct Node {
  PrimitivePtr primitive;
  uint32_t first_operand;
  uint32_t first_scalar;
  uint32_t scalar_count;
  Ref first_result;
  const Site* site;

  Ref end_result() const { return first_result + static_cast<Ref>(primitive->results.size()); }
};

// Nodes in the order they were recorded, with their operands and scalars in shared pools.
struct Graph {
  // Returns the node's first result.
  Ref append(PrimitivePtr primitive, std::span<const Ref> node_operands,
             std::span<const Scalar> node_scalars, const Site* site);

  void reserve_like(const Graph& other) {
    nodes.reserve(other.nodes.size());
    operands.reserve(other.operands.size());
    scalars.reserve(other.scalars.size());
  }

  std::span<const Ref> operands_of(const Node& node) const {
    return std::span(operands).subspan(node.first_operand, node.primitive->operands.size());
  }
  std::span<const Scalar> scalars_of(const Node& node) const {
    return std::span(scalars).subspan(node.first_scalar, node.scalar_count);
  }

  // The position of the node that makes a result, and the array in which that is stored.
  size_t maker_of(Ref ref) const;
  const Type& result(Ref ref) const;
  // Adds the nodes that feed an output or a node that is already live.
  void mark_live(std::span<const Ref> outputs, std::vector<bool>& live) const;
  // For each node, whether it has an effect, which keeps it live.
  std::vector<bool> effects() const;

  std::vector<Node> nodes;
  std::vector<Ref> operands;
  std::vector<Scalar> scalars;
  Ref result_count = 0;
};

}  // namespace torch_pjrt::ir
