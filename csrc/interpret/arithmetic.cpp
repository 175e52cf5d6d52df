#include "interpret/arithmetic.h"

#include <algorithm>
#include <map>

#include "cpu/arithmetic.h"
#include "interpret/parallel.h"

namespace torch_pjrt::interpret {
namespace {

using cpu::Arithmetic;

struct Form {
  Arithmetic op;
  // Which arguments are its operands.
  size_t first;
  size_t count;
  // What a further argument, if there is one, must be.
  double number = 0;
};

const Form* form_named(std::string_view name) {
  using enum Arithmetic;
  static const auto& forms = *new std::map<std::string_view, Form>{
      {"add", {kAdd, 0, 2, 1}},    {"sub", {kSubtract, 0, 2, 1}},  {"mul", {kMultiply, 0, 2}},
      {"div", {kDivide, 0, 2}},    {"copy", {kConvert, 1, 1}},     {"neg", {kNegate, 0, 1}},
      {"pow", {kSquare, 0, 1, 2}}, {"rsqrt", {kInverseRoot, 0, 1}}};
  const auto found = forms.find(name);
  return found != forms.end() ? &found->second : nullptr;
}

// The one stride with which `view`, broadcast, moves along these axes of the result, if there is
// one.
std::optional<int64_t> joint_stride(const ir::Geometry& view, const ir::Geometry& result,
                                    std::span<const int64_t> axes) {
  std::optional<int64_t> innermost;
  int64_t inside = 1;
  for (size_t i = axes.size(); i-- > 0; inside *= result.sizes[axes[i]]) {
    if (result.sizes[axes[i]] == 1) continue;
    const int64_t axis = axes[i] + std::ssize(view.sizes) - std::ssize(result.sizes);
    const int64_t stride = axis < 0 || view.sizes[axis] == 1 ? 0 : view.strides[axis];
    if (!innermost) innermost = stride;
    if (stride != *innermost * inside) return std::nullopt;
  }
  return innermost.value_or(0);
}

// One of an evaluation's operands, or of its scalars.
struct Source {
  size_t index;
  bool is_scalar;
};

// The operands as matrices, without their data.
struct Layout {
  std::vector<cpu::Matrix> operands;
  int64_t columns;
};

std::optional<Layout> layout_of(const std::vector<const ir::Geometry*>& views,
                                const ir::Geometry& result) {
  const std::span<const int64_t> order = result.stored_order;
  for (size_t split = 0; split <= order.size(); ++split) {
    Layout layout{.columns = product(pick(result.sizes, {order.begin() + split, order.end()}))};
    // ATen is quicker on many short rows.
    if (result.stored.numel() > 32 * layout.columns) break;
    for (const ir::Geometry* view : views) {
      const std::optional<int64_t> row = joint_stride(*view, result, order.first(split));
      const std::optional<int64_t> column = joint_stride(*view, result, order.subspan(split));
      if (row && column && *column <= 1)
        layout.operands.push_back({nullptr, view->dtype, *row, *column});
    }
    if (layout.operands.size() == views.size()) return layout;
  }
  return std::nullopt;
}

}  // namespace

ir::Primitive::Evaluate arithmetic_evaluation(const BoundOp& bound, std::string_view name,
                                              DType common, const ir::Geometry& result) {
  const auto has_usual_type = [](const ir::Geometry& view) {
    return view.dtype == DType::kF32 || view.dtype == DType::kBF16;
  };
  const Form* const form = form_named(name);
  if (form == nullptr || !has_usual_type(result)) return nullptr;
  const size_t end = form->first + form->count;
  // The further argument is fixed, as an exponent is, or is given anew at each evaluation.
  const bool is_fixed =
      form->number != 0 && end < bound.arguments.size() && bound.arguments[end].isScalar();
  const bool has_number = form->number != 0 && !is_fixed;
  // An `out` argument only says where the result goes.
  const size_t outs = bound.op.schema().arguments().back().is_out() ? 1 : 0;
  if (bound.holes.size() != end + (has_number ? 1 : 0) + outs ||
      (form->op != Arithmetic::kConvert &&
       bound.holes.size() + (is_fixed ? 1 : 0) != bound.arguments.size()) ||
      (is_fixed && !bound.arguments[end].toScalar().equal(form->number)) ||
      (has_number && (bound.holes[end].kind != BoundOp::Hole::kNumber ||
                      c10::isComplexType(bound.holes[end].dtype)))) {
    return nullptr;
  }
  static const ir::Geometry& single = *new auto(ir::Geometry::contiguous({DType::kF32, {}}));
  std::vector<const ir::Geometry*> views;
  std::vector<Source> sources;
  for (const BoundOp::Hole& hole : std::span(bound.holes).subspan(form->first, form->count)) {
    if (hole.kind != BoundOp::Hole::kTensor) {
      // For bfloat16, some of the CPU's ops round the number first and others do not.
      if (form->count != 2 || result.dtype != DType::kF32 || common != DType::kF32 ||
          hole.dtype == at::kUInt64 || c10::isComplexType(hole.dtype)) {
        return nullptr;
      }
      views.push_back(&single);
      sources.push_back({hole.index, true});
      continue;
    }
    const BoundOp::Tensor& given = bound.tensors[hole.index];
    // A copy within one type must keep a NaN's bits. The CPU rounds some mixed operands first.
    const bool converts = given.geometry.dtype != result.dtype;
    if (!given.operand || !has_usual_type(given.geometry) ||
        converts != (form->op == Arithmetic::kConvert))
      return nullptr;
    views.push_back(&given.geometry);
    sources.push_back({*given.operand, false});
  }
  const std::optional<Layout> layout = layout_of(views, result);
  if (!layout) return nullptr;
  const int64_t rows = result.stored.numel() / layout->columns;
  // Beyond a tile, ATen is quicker wherever operands would have to be widened or repeated first.
  if (result.stored.numel() > cpu::kTileElements && (rows != 1 || views[0]->dtype != DType::kF32))
    return nullptr;
  return [=, layout = *layout](ir::Evaluation& call) {
    if (has_number && call.scalars.back().as<double>() != form->number) return false;
    std::array<cpu::Matrix, 2> matrices{};
    std::array<float, 2> numbers{};
    for (size_t i = 0; i < sources.size(); ++i) {
      const auto [index, is_scalar] = sources[i];
      matrices.at(i) = layout.operands[i];
      if (is_scalar) {
        numbers.at(i) = call.scalars[index].as<float>();
        matrices.at(i).data = &numbers.at(i);
      } else {
        matrices.at(i).data = call.operands[index].data;
        if (form->op != Arithmetic::kConvert) call.try_reuse(0, index);
      }
    }
    cpu::apply_arithmetic(form->op, std::span(matrices).first(sources.size()), rows, layout.columns,
                          {call.allocate(0), call.result_geometries[0].dtype, {}}, aten_threads());
    return true;
  };
}

}  // namespace torch_pjrt::interpret
