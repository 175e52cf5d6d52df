// A computation is a graph as a function: of arrays, its inputs, and of numbers, its parameters.
// It has no buffers and does not change, so it can be divided, lowered and nested on any thread.
#pragma once

#include "ir/graph.h"

namespace torch_pjrt::ir {

struct Computation {
  struct Input {
    Type type;
    // The output that is written into this input's buffer.
    std::optional<size_t> donated_to;
    Sharding sharding;
  };
  struct Output {
    Ref ref;
    // That of its buffer. The result itself may have the same elements in another shape.
    Type type;
    // Chosen when it is partitioned.
    Sharding sharding;
  };
  // Writes a node, given its position, its operands and its own scalars.
  using LowerNode = std::function<hlo::Ops(size_t, hlo::Ops, hlo::Ops)>;

  std::vector<Ref> output_refs() const;
  // Everything that decides what it does, but for the values of the scalars.
  CacheKey key() const;
  // With the values of the scalars too.
  CacheKey content() const;
  // Whether an input is divided among devices, or a node has a mark.
  bool is_partitioned() const;
  // The target for a function of this computation, which has float64 only if it must.
  hlo::Target suited(hlo::Target target) const;
  // Writes every node. The results have their nodes' shapes.
  hlo::Ops lower(LoweringContext& context, const hlo::Ops& arrays, const hlo::Ops& numbers) const;
  hlo::Ops lower_by(const LowerNode& lower_node, LoweringContext& context, const hlo::Ops& arrays,
                    const hlo::Ops& numbers) const;

  Graph graph;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<DType> parameters;
};

// Gives a primitive what it must know of a body that it runs so many times.
void account_for_body(Primitive& primitive, const Computation& body, int64_t runs);

// The primitive that runs `body`, whose inputs and outputs have these sizes but may lie otherwise.
PrimitivePtr call_primitive(std::string name, const std::shared_ptr<const Computation>& body,
                            std::vector<Geometry> operands, std::vector<Geometry> results);

}  // namespace torch_pjrt::ir
