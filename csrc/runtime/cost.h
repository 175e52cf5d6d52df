// Where the device's time goes, for the summary of explain(). While none listens, it costs a load.
#pragma once

#include <optional>

#include "base/listener.h"
#include "base/metrics.h"
#include "base/site.h"

namespace torch_pjrt::runtime {

struct Cost {
  enum Phase : uint8_t { kInterpreted, kCompiling, kCompiled };

  Phase phase;
  const Site* site;
  int64_t nanoseconds;
};

// Publishes the time from its construction to its destruction.
class ScopedCost {
 public:
  ScopedCost(Cost::Phase phase, const Site* site) : phase_(phase), site_(site) {
    if (Listener<Cost>::any()) stopwatch_.emplace();
  }
  ScopedCost(const ScopedCost&) = delete;
  ScopedCost& operator=(const ScopedCost&) = delete;
  ~ScopedCost() {
    if (stopwatch_) Listener<Cost>::publish({phase_, site_, stopwatch_->nanoseconds()});
  }

 private:
  Cost::Phase phase_;
  const Site* site_;
  std::optional<Stopwatch> stopwatch_;
};

}  // namespace torch_pjrt::runtime
