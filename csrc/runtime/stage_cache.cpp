#include "runtime/stage_cache.h"

#include "base/metrics.h"
#include "base/process.h"
#include "runtime/cost.h"

namespace torch_pjrt::runtime {

Outcome StageCache::run(ir::Computation stage, std::span<const Argument> arguments) {
  constexpr size_t kCapacity = 1024;
  static Counter& runs = counter("CompiledStageRuns");
  const std::vector<ir::Scalar> scalars = stage.graph.scalars;
  const Site* site = stage.graph.nodes[0].site;
  CacheKey key = stage.key();
  auto found = entries_.find(key);
  if (found == entries_.end() || !found->second.plan.fits(scalars)) {
    const ScopedCost cost(Cost::kCompiling, site);
    compile::ScalarPlan plan(stage.graph, found != entries_.end() ? &found->second.plan : nullptr);
    entries_.erase(key);
    if (entries_.size() >= kCapacity || (entries_.size() % 16 == 15 && spare_mappings() <= 0))
      clear();
    ir::Computation bound = plan.bind(std::move(stage));
    CompiledCode code(executables_, bound);
    found =
        entries_.emplace(std::move(key), Entry{std::move(plan), std::move(bound), std::move(code)})
            .first;
  }
  const ScopedCost cost(Cost::kCompiled, site);
  ++runs;
  found->second.code.upload_parameters(found->second.plan.arguments(scalars));
  return found->second.code.run(arguments);
}

}  // namespace torch_pjrt::runtime
