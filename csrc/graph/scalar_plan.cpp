#include "graph/scalar_plan.h"

#include <map>
#include <tuple>

namespace torch_pjrt::graph {

ScalarPlan::ScalarPlan(const std::vector<Scalar>& scalars, const ScalarPlan* earlier) {
  // Relatives share an input if they are equal now and were treated alike before.
  using Kinship = std::tuple<uint32_t, DType, int64_t, std::optional<size_t>, int64_t>;
  std::map<Kinship, size_t> shared;
  for (size_t i = 0; i < scalars.size(); ++i) {
    const Scalar& scalar = scalars[i];
    const Use before = earlier != nullptr ? earlier->uses_[i] : Use{.constant = scalar.bits};
    if (!scalar.moves && !before.input && before.constant == scalar.bits) {
      uses_.push_back(before);
      continue;
    }
    size_t input = sources_.size();
    if (scalar.family != 0) {
      const Kinship kin{scalar.family, scalar.dtype, scalar.bits, before.input, before.constant};
      input = shared.try_emplace(kin, input).first->second;
    }
    if (input == sources_.size()) sources_.push_back(i);
    uses_.push_back({.input = input});
  }
}

bool ScalarPlan::fits(const std::vector<Scalar>& scalars) const {
  for (size_t i = 0; i < scalars.size(); ++i) {
    if (!fits(scalars, i)) return false;
  }
  return true;
}

bool ScalarPlan::fits(const std::vector<Scalar>& scalars, size_t position) const {
  const Use& use = uses_[position];
  return scalars[position].bits == (use.input ? scalars[sources_[*use.input]].bits : use.constant);
}

}  // namespace torch_pjrt::graph
