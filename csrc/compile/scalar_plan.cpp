#include "compile/scalar_plan.h"

#include <map>
#include <tuple>

namespace torch_pjrt::compile {

ScalarPlan::ScalarPlan(const std::vector<ir::Scalar>& scalars, const ScalarPlan* earlier) {
  // Relatives share a parameter if they are equal now and were treated alike before.
  using Kinship = std::tuple<uint32_t, DType, int64_t, std::optional<uint32_t>, int64_t>;
  std::map<Kinship, size_t> shared;
  for (size_t i = 0; i < scalars.size(); ++i) {
    const ir::Scalar& scalar = scalars[i];
    const Use before = earlier != nullptr ? earlier->uses_[i] : Use{.constant = scalar.bits};
    if (!scalar.varies && !before.parameter && before.constant == scalar.bits) {
      uses_.push_back(before);
      continue;
    }
    size_t parameter = sources_.size();
    if (scalar.family != 0) {
      const Kinship kin{scalar.family, scalar.dtype, scalar.bits, before.parameter,
                        before.constant};
      parameter = shared.try_emplace(kin, parameter).first->second;
    }
    if (parameter == sources_.size()) sources_.push_back(i);
    uses_.push_back({.parameter = parameter});
  }
}

bool ScalarPlan::fits(const std::vector<ir::Scalar>& scalars) const {
  for (size_t i = 0; i < scalars.size(); ++i) {
    const auto& [parameter, constant] = uses_[i];
    if (scalars[i].bits != (parameter ? scalars[sources_[*parameter]].bits : constant))
      return false;
  }
  return true;
}

ir::Computation ScalarPlan::bind(ir::Computation computation) const {
  std::vector<ir::Scalar>& scalars = computation.graph.scalars;
  for (size_t i = 0; i < scalars.size(); ++i) scalars[i].parameter = uses_[i].parameter;
  for (size_t source : sources_) computation.parameters.push_back(scalars[source].dtype);
  return computation;
}

std::vector<ir::Scalar> ScalarPlan::arguments(const std::vector<ir::Scalar>& scalars) const {
  std::vector<ir::Scalar> values;
  values.reserve(sources_.size());
  for (size_t source : sources_) values.push_back(scalars[source]);
  return values;
}

}  // namespace torch_pjrt::compile
