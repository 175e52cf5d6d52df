#include "interpret/small_ops.h"

#include <algorithm>

#include "interpret/arithmetic.h"
#include "interpret/small_rows.h"

namespace torch_pjrt::interpret {
namespace {

constexpr int64_t kMostSmallElements = 1024;

// One side of a binary op: an operand, or else one of the scalars.
struct Side {
  std::optional<size_t> operand;
  size_t scalar = 0;
  // Zero if one element serves for all.
  int64_t step = 0;
};

using Sides = std::array<Side, 2>;
using BinaryLoop = void (*)(ir::Evaluation&, const Sides&);

template <typename Number, typename Function>
void binary_loop(ir::Evaluation& call, const Sides& sides) {
  std::array<Number, 2> numbers{};
  std::array<const Number*, 2> data{};
  for (size_t i = 0; i < 2; ++i) {
    if (const std::optional<size_t> operand = sides[i].operand) {
      data[i] = reinterpret_cast<const Number*>(call.operands[*operand].data);
      call.try_reuse(0, *operand);
    } else {
      numbers[i] = call.scalars[sides[i].scalar].as<Number>();
      data[i] = &numbers[i];
    }
  }
  auto* const out = reinterpret_cast<bool*>(call.allocate(0));
  const int64_t count = call.result_geometries[0].extent;
  for (int64_t i = 0; i < count; ++i)
    out[i] = Function()(data[0][i * sides[0].step], data[1][i * sides[1].step]);
}

template <typename Number>
BinaryLoop comparison_named(std::string_view name) {
  if (name == "eq") return binary_loop<Number, std::equal_to<>>;
  if (name == "ne") return binary_loop<Number, std::not_equal_to<>>;
  if (name == "lt") return binary_loop<Number, std::less<>>;
  if (name == "le") return binary_loop<Number, std::less_equal<>>;
  if (name == "gt") return binary_loop<Number, std::greater<>>;
  return name == "ge" ? binary_loop<Number, std::greater_equal<>> : nullptr;
}

BinaryLoop loop_named(std::string_view name, DType common) {
  if (common == DType::kF32) return comparison_named<float>(name);
  if (common == DType::kI64) return comparison_named<int64_t>(name);
  if (common != DType::kBool) return nullptr;
  if (name == "bitwise_and") return binary_loop<uint8_t, std::logical_and<>>;
  return name == "bitwise_or" ? binary_loop<uint8_t, std::logical_or<>> : nullptr;
}

std::optional<Side> side_of(const BoundOp& bound, const BoundOp::Hole& hole, DType common,
                            const ir::Geometry& result) {
  if (hole.kind != BoundOp::Hole::kTensor) return Side{.scalar = hole.index};
  const BoundOp::Tensor& given = bound.tensors[hole.index];
  const ir::Geometry& view = given.geometry;
  const bool is_single = view.stored.numel() == 1;
  const bool is_alike =
      view.dense && view.sizes == result.sizes && view.stored_order == result.stored_order;
  if (!given.operand || view.dtype != common || !(is_single || is_alike)) return std::nullopt;
  return Side{.operand = given.operand, .step = is_single ? 0 : 1};
}

// The op takes (self, other), and gives flags.
ir::Primitive::Evaluate binary_evaluation(const BoundOp& bound, std::string_view name, DType common,
                                          const ir::Geometry& result) {
  const BinaryLoop loop = loop_named(name, common);
  if (loop == nullptr || result.dtype != DType::kBool || bound.holes.size() != 2 ||
      bound.arguments.size() != 2) {
    return nullptr;
  }
  const std::optional<Side> self = side_of(bound, bound.holes[0], common, result);
  const std::optional<Side> other = side_of(bound, bound.holes[1], common, result);
  if (!self || !other) return nullptr;
  return [=, sides = Sides{*self, *other}](ir::Evaluation& call) {
    loop(call, sides);
    return true;
  };
}

bool copy_operand(ir::Evaluation& call) {
  call.overwrite(0, 0);
  return true;
}

template <bool kAll>
bool reduce_flags(ir::Evaluation& call) {
  const std::span flags(call.operands[0].data, call.operand_geometries[0].extent);
  const auto is_set = [](std::byte flag) { return flag != std::byte{0}; };
  const bool result =
      kAll ? std::ranges::all_of(flags, is_set) : std::ranges::any_of(flags, is_set);
  *call.allocate(0) = static_cast<std::byte>(result);
  return true;
}

}  // namespace

ir::Primitive::Evaluate loop_for(const BoundOp& bound, DType common) {
  const auto is_unusual = [](const BoundOp::Tensor& each) {
    return each.is_conj || each.is_neg || each.geometry.extent == 0;
  };
  const auto is_large = [](const BoundOp::Tensor& each) {
    return each.geometry.stored.numel() > kMostSmallElements;
  };
  const std::optional<size_t> returned =
      bound.returns.size() == 1 ? bound.returns[0] : std::nullopt;
  if (!returned || std::ranges::any_of(bound.tensors, is_unusual)) return nullptr;
  const ir::Geometry& result = bound.tensors[*returned].geometry;
  std::string_view name = bound.op.operator_name().name;
  name.remove_prefix(name.rfind(':') + 1);
  if (name.ends_with('_')) name.remove_suffix(1);
  if (ir::Primitive::Evaluate vectorized = arithmetic_evaluation(bound, name, common, result))
    return vectorized;
  if (ir::Primitive::Evaluate by_rows = row_evaluation(bound, name)) return by_rows;
  if (std::ranges::any_of(bound.tensors, is_large)) return nullptr;
  const ir::Geometry& first = bound.tensors[0].geometry;
  if (name == "copy") {
    const bool is_plain =
        bound.tensors.size() == 2 && first.type() == bound.tensors[1].geometry.type();
    return is_plain ? copy_operand : nullptr;
  }
  if (name == "all" || name == "any") {
    if (bound.arguments.size() != 1 || first.dtype != DType::kBool || !first.dense) return nullptr;
    return name == "all" ? reduce_flags<true> : reduce_flags<false>;
  }
  return binary_evaluation(bound, name, common, result);
}

}  // namespace torch_pjrt::interpret
