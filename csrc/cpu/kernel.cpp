#include "cpu/kernel.h"

#include <algorithm>
#include <stdexcept>

#include "base/text.h"
#include "hlo/arrays.h"

namespace torch_pjrt::cpu {
namespace {

// `arrays` are of anything with a dtype and dims.
template <typename Arrays>
void check_arrays(const Kernel& kernel, const char* role, std::span<const ArraySpec> specs,
                  const Arrays& arrays) {
  if (arrays.size() != specs.size() && !specs.back().repeats &&
      !(specs.back().is_optional && arrays.size() + 1 == specs.size())) {
    throw std::logic_error(
        str_cat(kernel.name, ": expected ", specs.size(), ' ', role, "s, got ", arrays.size()));
  }
  for (size_t i = 0; i < arrays.size(); ++i) {
    const ArraySpec& spec = specs[std::min(i, specs.size() - 1)];
    const DType dtype = spec.dtype.value_or(arrays[i].dtype);
    const int64_t rank = spec.rank.value_or(std::ssize(arrays[i].dims));
    if (dtype == arrays[i].dtype && rank == std::ssize(arrays[i].dims)) continue;
    throw std::logic_error(str_cat(kernel.name, ": expected ", role, ' ', i, " to be ",
                                   name_of(dtype), " of rank ", rank, ", got ",
                                   name_of(arrays[i].dtype), '[', join(arrays[i].dims), ']'));
  }
}

}  // namespace

hlo::Ops Kernel::lower(const hlo::Ops& arrays, const Dims& config, std::vector<Type> types,
                       int64_t workspace_bytes) const {
  std::vector<Type> given;
  for (hlo::Op array : arrays) given.push_back(array.type());
  check_arrays(*this, "operand", operands, given);
  check_arrays(*this, "result", results, types);
  // XLA would compute an array once more for each shape in which it is read. So it is passed as it
  // was made, and the shape that the kernel is to see goes before the configuration.
  hlo::Ops passed;
  Dims shapes = {arrays.at(0).builder().target.kernel_sharers};
  for (hlo::Op array : arrays) {
    const bool is_overwritten = std::ssize(passed) < in_place;
    passed.push_back(is_overwritten ? array : hlo::before_reshape(array));
    shapes.push_back(array.rank());
    shapes.insert(shapes.end(), array.dims().begin(), array.dims().end());
  }
  hlo::CustomCall call{name, joined(std::move(shapes), config), std::move(types)};
  for (int i = 0; i < in_place; ++i) call.operand_to_result_aliases.emplace_back(i, i);
  call.workspace_bytes = workspace_bytes;
  return custom_call(passed, call);
}

void Kernel::operator()(const KernelCall& call) const {
  check_arrays(*this, "operand", operands, call.operands);
  check_arrays(*this, "result", results, call.results);
  run(call);
}

}  // namespace torch_pjrt::cpu
