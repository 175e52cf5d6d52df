// How the devices start: what is decided before the plugin is loaded, and what only it can say.
#pragma once

#include <map>

#include "compile/compiler.h"
#include "runtime/observer.h"

namespace torch_pjrt::runtime {

struct Setup {
  std::string library_path;
  pjrt::ClientOptions client_options;
  std::optional<pjrt::KeyValueStore> store;
  // Set while the plugin starts, and not left for children to find.
  std::map<std::string, std::string> environment;
  // Added to the message if it does not start.
  std::string advice;
  // Of a process that is one of several on its host, and so takes one device: its place there.
  std::optional<int64_t> local_rank;
  std::vector<DType> missing_dtypes;
  bool may_use_cudnn = true;

  compile::CompileOptions compile_options;
  // Overrides that are kept only if the plugin knows them.
  pjrt::Options tentative_overrides;
  // Likewise, and only while the user asks for deterministic algorithms.
  pjrt::Options deterministic_overrides;

  // For each device. Without one, it is the host's memory or what the plugin says.
  std::optional<int64_t> memory_limit;
  int64_t host_memory = 0;
  // Whether the plugin's large allocations are redirected. See pjrt/host_memory.h.
  bool pools_memory = false;
  size_t cached_programs = 0;
  std::optional<compile::DiskCache> disk_cache;
  bool donates = true;
  // Whether this process has more than one core to itself.
  bool has_spare_core = true;
  ObserverFactory make_observer;
  ExecutorChoice executor = ExecutorChoice::kAuto;
  InterpreterHooks interpreter_hooks;
};

struct Started {
  // Never destroyed.
  std::vector<const pjrt::Client*> devices;
  compile::CompileOptions compile_options;
  pjrt::Options deterministic_overrides;
};
Started start_plugin(const Setup& setup);

}  // namespace torch_pjrt::runtime
