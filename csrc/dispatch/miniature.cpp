#include "dispatch/miniature.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "dispatch/cpu_run.h"
#include "tensor/tensor.h"

namespace torch_pjrt::dispatch {
namespace {

using ir::Geometry;

Dims integers_in(const c10::Argument& argument, const c10::IValue& value) {
  if (argument.name().starts_with("dim") || argument.name() == "reduction") return {};
  if (value.isIntList()) return value.toIntVector();
  const std::string type = argument.real_type()->str();
  const bool is_number = type.starts_with("int") || type.starts_with("SymInt");
  return is_number && value.isInt() ? Dims{value.toInt()} : Dims();
}

}  // namespace

Dims sizes_in(const c10::Argument& argument, const c10::IValue& value) {
  if (!value.isInt() && !value.isIntList()) return {};
  const bool are_sizes =
      argument.real_type()->str().starts_with("SymInt") || argument.name() == "group";
  return are_sizes ? integers_in(argument, value) : Dims();
}

Geometry resized(const Geometry& view, const Dims& sizes) {
  if (sizes == view.sizes) return view;
  Dims axes = range(0, std::ssize(sizes));
  std::ranges::stable_sort(axes, {},
                           [&](int64_t i) { return std::pair(view.strides[i], view.sizes[i]); });
  // A stride and its new value: that of the previous axis, and that which would leave no gap.
  std::pair<int64_t, int64_t> previous = {0, 0};
  std::pair<int64_t, int64_t> next = {1, 1};
  Dims strides(sizes.size());
  for (int64_t axis : axes) {
    const int64_t stride = view.strides[axis];
    if (stride == next.first) {
      previous = next;
    } else if (stride != previous.first) {
      previous = {stride, std::max(previous.second, stride > next.first ? next.second : 0) + 1};
    }
    strides[axis] = previous.second;
    if (stride != 0 && view.sizes[axis] > 1)
      next = {stride * view.sizes[axis], previous.second * sizes[axis]};
  }
  return {view.dtype, sizes, strides};
}

Miniature::Miniature(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values)
    : values_(values.vec()) {
  std::set<int64_t> sizes;
  // A result's size may be one of these, and must not be taken for a small one.
  std::set<int64_t> other_numbers;
  for (size_t i = 0; i < values.size(); ++i) {
    map_tensors(values[i], [&](const at::Tensor& tensor) {
      if (tensor.is_xla()) originals_.push_back(tensor::geometry_of(tensor));
      sizes.insert(tensor.sizes().begin(), tensor.sizes().end());
      return tensor;
    });
    if (!values[i].isInt() && !values[i].isIntList()) continue;
    const c10::Argument& argument = op.schema().arguments()[i];
    const Dims numbers = integers_in(argument, values[i]);
    (sizes_in(argument, values[i]).empty() ? other_numbers : sizes)
        .insert(numbers.begin(), numbers.end());
  }
  // The sizes in a list need not divide each other, and their common multiples would be huge.
  const bool has_list = std::ranges::any_of(values, &c10::IValue::isTensorList);
  int64_t latest = 1;
  for (int64_t size : sizes) {
    if (size <= 1) continue;
    // From three on, there is room for a stride that lies between two others.
    if (size > 2) latest = std::max<int64_t>(latest, 2);
    int64_t step = 1;
    for (const auto& [other, small] : small_sizes_)
      step = !has_list && size % other == 0 ? std::lcm(step, small) : step;
    latest = (latest / step + 1) * step;
    while (other_numbers.contains(latest)) latest += step;
    small_sizes_[size] = latest;
  }
  shrink_numbers(op.schema());
}

Geometry Miniature::shrunk(const Geometry& view) const {
  Dims sizes = view.sizes;
  for (int64_t& size : sizes) size = shrunk(size);
  return resized(view, sizes);
}

Geometry Miniature::restored(const Geometry& small) const {
  Dims sizes = small.sizes;
  for (int64_t& size : sizes) {
    const auto found = std::ranges::find(small_sizes_, size, [](auto pair) { return pair.second; });
    if (found != small_sizes_.end()) size = found->first;
  }
  // A result that has taken an argument's strides has them exactly, on axes of size one too.
  for (const Geometry& original : originals_) {
    if (original.sizes == sizes && shrunk(original).strides == small.strides)
      return {small.dtype, sizes, original.strides};
  }
  return resized(small, sizes);
}

int64_t Miniature::shrunk(int64_t size) const { return size <= 1 ? size : small_sizes_.at(size); }

void Miniature::shrink_numbers(const c10::FunctionSchema& schema) {
  for (size_t i = 0; i < values_.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    Dims sizes = sizes_in(argument, values_[i]);
    if (argument.name() == "HxW") {  // Of group norm: the one size that is a product of others.
      const Geometry& input = originals_[0];
      const Dims spatial = range(std::min<int64_t>(2, input.type().rank()), input.type().rank());
      if (sizes[0] != product(pick(input.sizes, spatial))) continue;
      values_[i] = product(pick(shrunk(input).sizes, spatial));
    } else if (!sizes.empty()) {
      for (int64_t& size : sizes) size = shrunk(size);
      values_[i] = values_[i].isInt() ? c10::IValue(sizes[0]) : c10::IValue(sizes);
    } else if (argument.name().starts_with("scales") && values_[i].isDouble()) {
      values_[i] = c10::IValue();  // Of an interpolation: they no longer match the sizes.
    }
  }
}

}  // namespace torch_pjrt::dispatch
