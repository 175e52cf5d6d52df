#include "interpret/small_rows.h"

#include <algorithm>
#include <cmath>

#include "cpu/matvec.h"

namespace torch_pjrt::interpret {
namespace {

using Evaluate = ir::Primitive::Evaluate;

// Beyond this, ATen's vectors make up for its call.
constexpr int64_t kMostRowElements = 256;

bool has_plain_rows(const ir::Geometry& view, DType dtype = DType::kF32) {
  return view.dtype == dtype && view.dense && view.is_stored_row_major();
}

bool is_last_axis(int64_t axis, const ir::Geometry& view) {
  return !view.sizes.empty() && (axis == -1 || axis == std::ssize(view.sizes) - 1);
}

template <typename Element>
std::span<const Element> elements_of(const ir::Evaluation& call, size_t operand) {
  return {reinterpret_cast<const Element*>(call.operands[operand].data),
          call.operand_geometries[operand].extent / sizeof(Element)};
}

float* result_floats(ir::Evaluation& call) { return reinterpret_cast<float*>(call.allocate(0)); }

bool is_one(const ir::Scalar& scalar) { return scalar.as<double>() == 1; }

// mm, or with a bias before the factors, addmm.
Evaluate row_product(const BoundOp& bound, bool has_bias) {
  constexpr int64_t kMostWeights = int64_t{1} << 15;
  const size_t first = has_bias ? 1 : 0;
  const ir::Geometry& row = bound.tensors[first].geometry;
  const ir::Geometry& weight = bound.tensors[first + 1].geometry;
  const int64_t depth = weight.sizes[0];
  const int64_t columns = weight.sizes[1];
  const auto is_other_factor = [](const c10::IValue& each) {
    return each.isScalar() && !each.toScalar().equal(1);
  };
  const ir::Geometry& bias = bound.tensors[0].geometry;
  if (row.sizes[0] != 1 || !has_plain_rows(row) || weight.dtype != DType::kF32 ||
      std::ranges::count(weight.strides, 1) == 0 || columns > cpu::kMostMatvecColumns ||
      depth * columns >= kMostWeights || std::ranges::any_of(bound.arguments, is_other_factor) ||
      (has_bias && (!has_plain_rows(bias) || bias.stored.numel() != columns))) {
    return nullptr;
  }
  return [=, strides = weight.strides](ir::Evaluation& call) {
    if (!call.target.cpu_kernels || !std::ranges::all_of(call.scalars, is_one)) return false;
    float* const out = result_floats(call);
    cpu::multiply_vector({call.operands[first].data, DType::kF32, depth, 1},
                         {call.operands[first + 1].data, DType::kF32, strides[0], strides[1]},
                         depth, columns, out);
    if (has_bias)
      std::ranges::transform(std::span(out, columns), elements_of<float>(call, 0), out,
                             std::plus());
    return true;
  };
}

Evaluate row_gather(const BoundOp& bound) {
  const ir::Geometry& source = bound.tensors[0].geometry;
  const ir::Geometry& index = bound.tensors[1].geometry;
  if (!has_plain_rows(source) || !has_plain_rows(index, DType::kI64) ||
      !is_last_axis(bound.arguments[1].toInt(), source) ||
      index.sizes.size() != source.sizes.size() || index.stored.numel() > kMostRowElements ||
      !std::equal(index.sizes.begin(), index.sizes.end() - 1, source.sizes.begin())) {
    return nullptr;
  }
  return [width = source.sizes.back(), picks = index.sizes.back()](ir::Evaluation& call) {
    const std::span<const int64_t> places = elements_of<int64_t>(call, 1);
    const auto is_outside = [&](int64_t place) { return place < 0 || place >= width; };
    if (std::ranges::any_of(places, is_outside)) return false;
    const std::span<const float> x = elements_of<float>(call, 0);
    float* const out = result_floats(call);
    for (int64_t i = 0; i < std::ssize(places); ++i) out[i] = x[i / picks * width + places[i]];
    return true;
  };
}

Evaluate row_log_sum_exp(const BoundOp& bound) {
  const ir::Geometry& source = bound.tensors[0].geometry;
  const Dims axes = bound.arguments[1].toIntVector();
  if (!has_plain_rows(source) || axes.size() != 1 || !is_last_axis(axes[0], source) ||
      source.stored.numel() > kMostRowElements) {
    return nullptr;
  }
  return [width = source.sizes.back()](ir::Evaluation& call) {
    const std::span<const float> x = elements_of<float>(call, 0);
    float* const out = result_floats(call);
    for (int64_t i = 0; i < std::ssize(x) / width; ++i) {
      const std::span<const float> row = x.subspan(i * width, width);
      const double largest = std::ranges::max(row);
      const double shift = std::isinf(largest) ? 0 : largest;
      double sum = 0;
      for (float each : row) sum += std::exp(each - shift);
      out[i] = static_cast<float>(std::log(sum) + shift);
    }
    return true;
  };
}

}  // namespace

Evaluate row_evaluation(const BoundOp& bound, std::string_view name) {
  // The loops take each argument to be the operand of the same number, and write a new array.
  if (bound.op.schema().is_mutable() || bound.tensors.size() != bound.argument_tensors + 1 ||
      !has_plain_rows(bound.tensors.back().geometry)) {
    return nullptr;
  }
  const size_t count = bound.argument_tensors;
  for (size_t i = 0; i < count; ++i) {
    if (bound.tensors[i].operand != i) return nullptr;
  }
  if (name == "mm" && count == 2) return row_product(bound, false);
  if (name == "addmm" && count == 3) return row_product(bound, true);
  if (name == "gather" && count == 2) return row_gather(bound);
  return name == "logsumexp" && count == 1 ? row_log_sum_exp(bound) : nullptr;
}

}  // namespace torch_pjrt::interpret
