#pragma once

#include <optional>
#include <vector>

#include "ir/computation.h"

namespace torch_pjrt::compile {

// Which scalars of a program are compiled in as constants, and which are parameters. Scalars are
// known by their position in the graph's pool.
class ScalarPlan {
 public:
  // Makes parameters of the scalars that are expected to vary, or that `earlier` has seen vary.
  ScalarPlan(const ir::Graph& graph, const ScalarPlan* earlier);

  // Whether a program made by this plan can serve these values.
  bool fits(const std::vector<ir::Scalar>& scalars) const;
  // The same computation, with this plan's parameters.
  ir::Computation bind(ir::Computation computation) const;
  // The value of each parameter.
  std::vector<ir::Scalar> arguments(const std::vector<ir::Scalar>& scalars) const;

 private:
  struct Use {
    std::optional<uint32_t> parameter;
    int64_t constant = 0;
  };

  std::vector<Use> uses_;
  // For each parameter, the scalar that gives its value.
  std::vector<size_t> sources_;
};

}  // namespace torch_pjrt::compile
