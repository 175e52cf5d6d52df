// Turns StableHLO text into executables, by way of the disk cache if there is one.
#pragma once

#include <limits>
#include <optional>

#include "graph/disk_cache.h"
#include "pjrt/client.h"

namespace torch_pjrt::graph {

struct CompileOptions {
  pjrt::Options overrides;
  bool host_kernels = false;
  bool for_cpu = false;
  // Whether the text says which line recorded each op.
  bool source_lines = false;
  // About the most ops that are compiled together.
  size_t longest_stage = std::numeric_limits<size_t>::max();
  // For export: see hlo::Builder.
  bool portable = false;
};

struct Compiler {
  struct Compiled {
    pjrt::Executable executable;
    bool is_from_disk;
  };
  Compiled compile(const std::string& stablehlo) const;

  const pjrt::Client& client;
  CompileOptions options;
  std::optional<DiskCache> disk_cache;
};

}  // namespace torch_pjrt::graph
