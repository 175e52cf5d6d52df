// Turns StableHLO text into executables, by way of the disk cache if there is one.
#pragma once

#include <optional>

#include "compile/disk_cache.h"
#include "compile/options.h"
#include "pjrt/client.h"

namespace torch_pjrt::compile {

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

}  // namespace torch_pjrt::compile
