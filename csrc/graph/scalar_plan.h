#pragma once

#include <optional>
#include <vector>

#include "graph/template.h"

namespace torch_pjrt::graph {

// Which scalars of a program are constants, and which are run-time inputs.
class ScalarPlan {
 public:
  // Makes inputs of the scalars that are expected to move, or that `earlier` has seen move.
  ScalarPlan(const std::vector<Scalar>& scalars, const ScalarPlan* earlier);

  bool fits(const std::vector<Scalar>& scalars) const;
  bool fits(const std::vector<Scalar>& scalars, size_t position) const;
  // The input that serves the scalar at `position`, unless it is a constant.
  std::optional<size_t> input_for(size_t position) const { return uses_[position].input; }
  // For each input, the position of the scalar that gives its value.
  const std::vector<size_t>& sources() const { return sources_; }

 private:
  struct Use {
    std::optional<size_t> input;
    int64_t constant = 0;
  };

  std::vector<Use> uses_;
  std::vector<size_t> sources_;
};

}  // namespace torch_pjrt::graph
