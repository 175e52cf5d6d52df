#include "runtime/setup.h"

#include <cstdlib>
#include <limits>

#include "base/cache_key.h"
#include "base/metrics.h"
#include "base/process.h"
#include "base/text.h"
#include "base/warnings.h"
#include "hlo/builder.h"
#include "pjrt/ffi.h"

namespace torch_pjrt::runtime {
namespace {

// The algebraic simplifier changes the range, the exactness and the NaNs of float arithmetic. The
// other erases the optimization barriers that hlo/guards.h needs.
constexpr const char* kUnsafeCpuPasses = "algsimp,cse_barrier_expander";

class ScopedEnvironment {
 public:
  explicit ScopedEnvironment(const std::map<std::string, std::string>& variables) {
    for (const auto& [name, value] : variables) {
      const char* before = std::getenv(name.c_str());
      before_[name] = before != nullptr ? std::optional<std::string>(before) : std::nullopt;
      setenv(name.c_str(), value.c_str(), 1);
    }
  }
  ScopedEnvironment(const ScopedEnvironment&) = delete;
  ScopedEnvironment& operator=(const ScopedEnvironment&) = delete;
  ~ScopedEnvironment() {
    for (const auto& [name, value] : before_) {
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
    }
  }

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

const pjrt::Plugin& load(const Setup& setup) {
  try {
    return *new pjrt::Plugin(setup.library_path, setup.client_options, setup.store,
                             setup.pools_memory);
  } catch (const pjrt::Error& error) {
    throw pjrt::Error(str_cat(error.what(), setup.advice.empty() ? "" : "\n", setup.advice));
  }
}

std::vector<PJRT_Device*> own_devices(const pjrt::Plugin& plugin, const Setup& setup) {
  const std::vector<PJRT_Device*>& all = plugin.devices();
  if (!setup.local_rank) return all;
  // A plugin that joins processes has been told which chip, and some chips have two devices.
  if (all.size() == 1 || plugin.spans_processes()) return {all[0]};
  if (*setup.local_rank < std::ssize(all)) return {all[*setup.local_rank]};
  throw pjrt::Error(str_cat("local rank ", *setup.local_rank,
                            " needs a device of its own, but the ", "PJRT plugin ",
                            setup.library_path, " has ", all.size()));
}

bool accepts(const pjrt::Client& client, const pjrt::Options& overrides) {
  hlo::Builder builder;
  const hlo::Op only = builder.parameter({DType::kF32, {}});
  try {
    client.compile(builder.finish({only}), overrides);
    return true;
  } catch (const pjrt::Error&) {
    return false;
  }
}

// XLA's releases add and drop options, and one that is unknown would fail every compilation.
pjrt::Options known_to(const pjrt::Client& client, pjrt::Options overrides) {
  if (overrides.empty() || accepts(client, overrides)) return overrides;
  std::erase_if(overrides, [&](const auto& each) { return !accepts(client, {each}); });
  return overrides;
}

bool passes_cudnn_check(const pjrt::Client* client, const pjrt::Options& overrides,
                        const std::string& stablehlo) {
  static const NoDestructor<Cache<bool>> verdicts;
  return verdicts->find_or_make({static_cast<int64_t>(std::hash<std::string>()(stablehlo))}, [&] {
    bool agrees = false;
    std::string why = "its results differ from those of the plain loop";
    try {
      const std::vector<pjrt::Buffer> verdict =
          client->execute(client->compile(stablehlo, overrides), {}, 1);
      client->download(verdict[0], {DType::kBool, {}}, 0,
                       std::as_writable_bytes(std::span(&agrees, 1)));
    } catch (const std::runtime_error& error) {
      why = error.what();
    }
    ++counter(agrees ? "CudnnAttentionAccepted" : "CudnnAttentionRefused");
    if (!agrees)
      warn_once("cudnn",
                "attention runs without cuDNN for some shapes, and so more slowly: " + why);
    return agrees;
  });
}

int64_t memory_limit_of(const pjrt::Client& client, const Setup& setup) {
  if (setup.memory_limit) return *setup.memory_limit;
  if (client.is_cpu()) return setup.host_memory;
  return client.memory_limit().value_or(std::numeric_limits<int64_t>::max());
}

}  // namespace

Started start_plugin(const Setup& setup) {
  const ScopedEnvironment environment(setup.environment);
  const pjrt::Plugin& plugin = load(setup);
  Started started{.compile_options = setup.compile_options};
  for (PJRT_Device* device : own_devices(plugin, setup)) {
    const auto* client = new pjrt::Client(plugin, device);
    // A limit that the user has set is for each device, whatever the others use.
    const int64_t shared = setup.memory_limit ? INT64_MAX : setup.host_memory;
    client->memory().set_limit(memory_limit_of(*client, setup),
                               client->is_cpu() ? std::optional(shared) : std::nullopt);
    started.devices.push_back(client);
  }
  const pjrt::Client& first = *started.devices[0];
  compile::CompileOptions& options = started.compile_options;
  options.overrides.merge(known_to(first, setup.tentative_overrides));
  started.deterministic_overrides = known_to(first, setup.deterministic_overrides);
  options.target.is_xla_cpu = first.is_cpu();
  options.target.is_accelerator = !first.is_cpu();
  if (plugin.is_cuda() && setup.may_use_cudnn)
    options.target.passes_cudnn_check =
        std::bind_front(passes_cudnn_check, &first, options.overrides);
  if (options.target.is_xla_cpu)
    options.overrides.try_emplace("xla_disable_hlo_passes", std::string(kUnsafeCpuPasses));
  options.target.cpu_kernels = options.target.cpu_kernels && first.is_cpu() && pjrt::has_ffi(first);
  options.target.polls_for_interrupts =
      options.target.cpu_kernels || (plugin.is_cuda() && pjrt::has_ffi(first));
  return started;
}

}  // namespace torch_pjrt::runtime
