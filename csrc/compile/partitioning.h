// A program over sharded arrays, in stages.
//
// XLA's partitioner works out every array's sharding from the few that are marked, but it would
// see only one stage at a time. So it is first given the whole program, in a form that is quick to
// compile: the probe. What it decides there is then pinned at the stages' ends, and tells the
// lowerings which shards they may give to a tuned kernel.
#pragma once

#include "compile/compiler.h"
#include "compile/program_text.h"
#include "compile/stages.h"

namespace torch_pjrt::compile {

// The options of a single device, made fit for so many.
CompileOptions for_partitions(CompileOptions options, int64_t count);

// The stages' inputs and outputs have shardings, and `slot_bytes` are those of one device.
Stages partition(const ir::Computation& whole, const CompileOptions& options,
                 const Compiler& prober);

// Its parameters are always packed. Each op's location is named by its node's position in the
// stage.
ProgramText write_partitioned(const Stage& stage, const CompileOptions& options,
                              size_t packed_count);

}  // namespace torch_pjrt::compile
