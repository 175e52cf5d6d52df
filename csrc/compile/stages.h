// XLA's compile time grows faster than a program, so a long computation runs as a sequence of
// stages, each an executable of its own. They pass buffers to each other through numbered slots:
// first the computation's inputs, then its outputs, then the arrays in between.
#pragma once

#include <map>

#include "compile/options.h"
#include "ir/computation.h"

namespace torch_pjrt::compile {

struct Stage {
  // Whether it is one node that runs outside any executable.
  bool is_standalone() const;

  ir::Computation computation;
  // The slots of its inputs and outputs, and the whole's number for each of its parameters.
  std::vector<size_t> reads;
  std::vector<size_t> writes;
  std::vector<size_t> parameters;
  // The slots whose buffers it takes over, and those that no later stage needs.
  std::vector<size_t> donated;
  std::vector<size_t> finished;
  // The position of its first node in the whole.
  size_t first_node = 0;
  // In a partitioned program: what the partitioner is expected to make of some nodes' operands,
  // and then of their first results, as each is before it is rearranged.
  std::map<size_t, std::vector<ShardedShape>> expectations;
};

struct MemoryNeed {
  // What a run takes beside its inputs, and the part of that which is no output.
  int64_t bytes = 0;
  int64_t scratch_bytes = 0;
};

struct Stages {
  // Given what each stage takes for itself.
  MemoryNeed memory_need(const Dims& scratch_bytes) const;

  std::vector<Stage> stages;
  std::vector<int64_t> slot_bytes;
  // The value of the whole in each slot, and its type. Not for a program that stayed whole.
  std::vector<ir::Ref> slot_refs;
  std::vector<Type> slot_types;
  // The slots from here on are neither inputs nor outputs.
  size_t first_between = 0;
};

Stages divide_into_stages(const ir::Computation& whole, const CompileOptions& options);
// For a computation that is inlined already. The stages' nodes are its own, in order.
Stages divide_inlined(ir::Computation inlined, const CompileOptions& options);

}  // namespace torch_pjrt::compile
