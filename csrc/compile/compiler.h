// Turns StableHLO text into executables, by way of the disk cache if there is one.
#pragma once

#include <optional>

#include "compile/disk_cache.h"
#include "compile/options.h"
#include "pjrt/device_group.h"

namespace torch_pjrt::compile {

struct Compiler {
  struct Compiled {
    pjrt::Executable executable;
    bool is_from_disk;
  };
  Compiled compile(const std::string& stablehlo, bool is_partitioned = false) const;

  const pjrt::Client& client;
  CompileOptions options;
  std::optional<DiskCache> disk_cache;
  // All the process's devices. Only the first has partitioned programs.
  pjrt::DeviceGroup devices;
};

}  // namespace torch_pjrt::compile
