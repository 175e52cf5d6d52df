#include "compile/compiler.h"

#include <thread>

#include <utility>

#include "base/metrics.h"
#include "base/text.h"
#include "base/timeline.h"
#include "base/warnings.h"

namespace torch_pjrt::compile {
namespace {

// Null if the program is not there, or the plugin will not have it.
pjrt::Executable load(const pjrt::Client& client, const DiskCache& cache, const std::string& key) {
  const ScopedSpan span(Row::kDevice, "load from disk");
  try {
    const std::optional<std::string> saved = cache.find(key);
    return saved ? client.deserialize(*saved) : nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

Compiler::Compiled Compiler::compile(const std::string& stablehlo, bool is_partitioned) const {
  const Dims ids = is_partitioned ? devices.ids() : Dims{client.id()};
  const auto partitioning = is_partitioned ? std::optional(pjrt::Partitioning()) : std::nullopt;
  pjrt::Options overrides = options.overrides;
  // With a core for each device, the parts of a loop would only wait behind another device's work.
  const auto disabled = overrides.find("xla_disable_hlo_passes");
  auto* passes =
      disabled != overrides.end() ? std::get_if<std::string>(&disabled->second) : nullptr;
  if (partitioning && passes != nullptr && std::thread::hardware_concurrency() < 2 * ids.size())
    *passes += ",cpu-parallel-task-assigner";
  std::string key;
  if (disk_cache) {
    const pjrt::Description device = client.describe();
    key = str_cat(device.kind, ' ', device.platform_version, '\n',
                  pjrt::encode_compile_options(overrides, ids, partitioning), '\n', stablehlo);
    pjrt::Executable loaded = load(client, *disk_cache, key);
    ++counter(loaded ? "PersistentCacheHit" : "PersistentCacheMiss");
    if (loaded) return {std::move(loaded), true};
  }
  const ScopedSpan span(Row::kDevice, "compile");
  pjrt::Executable executable = client.compile_for(ids, stablehlo, overrides, partitioning);
  try {
    if (disk_cache && !disk_cache->read_only) disk_cache->store(key, client.serialize(executable));
  } catch (const std::exception& error) {
    warn_once("disk cache",
              str_cat("a program could not be saved in the disk cache: ", error.what()));
  }
  return {std::move(executable), false};
}

}  // namespace torch_pjrt::compile
