#include "hlo/elementwise.h"

#include <cmath>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/text.h"
#include "hlo/broadcast.h"
#include "hlo/guards.h"
#include "hlo/loop_shape.h"

namespace torch_pjrt::hlo {
namespace {

// What this processor makes of a float that no integer can hold. XLA always saturates.
#ifdef __x86_64__
constexpr bool kSaturates = false;
#else
constexpr bool kSaturates = true;
#endif

std::pair<Op, Op> align(std::string_view name, Term a, Term b) {
  if (!a.op) a.op = b.op.builder().real(a.number, b.op.dtype());
  if (!b.op) b.op = a.op.builder().real(b.number, a.op.dtype());
  if (a.op.dtype() != b.op.dtype()) {
    throw std::invalid_argument(str_cat(name, " expected operands of one dtype, got ",
                                        name_of(a.op.dtype()), " and ", name_of(b.op.dtype())));
  }
  const Dims dims = broadcast_dims(a.op.dims(), b.op.dims());
  return {broadcast_to(a.op, dims), broadcast_to(b.op, dims)};
}

Op compare(std::string_view direction, Term a, Term b) {
  const auto [left, right] = align("compare", a, b);
  // Without its type, a comparison of two constants is folded as if they had no sign.
  const char* type =
      is_signed_integer(left.dtype()) ? ", compare_type = #stablehlo<comparison_type SIGNED>" : "";
  return emit_elementwise(
      "stablehlo.compare", {left, right}, DType::kBool,
      str_cat("comparison_direction = #stablehlo<comparison_direction ", direction, ">", type));
}

Op to_real(std::string_view name, Op x) { return emit_elementwise(name, {x}, real_of(x.dtype())); }

// XLA expands these into polynomials, or calls a library.
bool is_elementary(std::string_view name) {
  static const auto& names = *new std::set<std::string_view>{
      "atan2", "cosine", "exponential", "exponential_minus_one", "log", "log_plus_one", "power",
      "sine",  "tan",    "tanh"};
  return name.starts_with("chlo.") || names.contains(name.substr(name.find('.') + 1));
}

Op elementwise(std::string_view name, Ops operands) {
  Builder& builder = operands[0].builder();
  if (builder.target.portable && name.starts_with("chlo."))
    return builder.target.expand_chlo(name, operands);
  if (!is_elementary(name)) return emit_elementwise(name, operands, operands[0].dtype());
  for (Op& operand : operands) operand = unknown_to_llvm(operand);
  return rounded_once(emit_elementwise(name, operands, operands[0].dtype()));
}

}  // namespace

Op unary(std::string_view name, Op x) {
  const Op y = elementwise(name, {x});
  // XLA takes these for cheap, and would call the C library again for each element of a broadcast.
  if ((name == "stablehlo.sine" || name == "stablehlo.cosine") && x.numel() >= 64)
    return materialized(y);
  if (name != "chlo.erf" || x.dtype() != DType::kF32) return y;
  // XLA's erf stops one unit short of 1, which gives gelu(-1e10) a value of -300.
  constexpr double kRoundsToOne = 3.8325;
  return select(x > kRoundsToOne, 1, select(x < -kRoundsToOne, -1, y));
}

Op binary(std::string_view name, Term a, Term b) {
  const auto [left, right] = align(name, a, b);
  return elementwise(name, {left, right});
}

Op operator*(Term a, Term b) {
  const auto [x, y] = align("stablehlo.multiply", a, b);
  if (is_complex(x.dtype()) && x.builder().target.is_xla_cpu) {
    return complex(real(x) * real(y) - imag(x) * imag(y), real(x) * imag(y) + imag(x) * real(y));
  }
  return rounded_once(binary("stablehlo.multiply", x, y));
}

Op operator+(Term a, Term b) {
  for (Term* term : {&a, &b}) {
    if (term->op) term->op = unfolded(term->op);
  }
  return binary("stablehlo.add", a, b);
}

Op operator-(Term a, Term b) { return binary("stablehlo.subtract", a, b); }
Op operator/(Term a, Term b) { return binary("stablehlo.divide", a, b); }
Op operator%(Term a, Term b) { return binary("stablehlo.remainder", a, b); }
Op operator&(Term a, Term b) { return binary("stablehlo.and", a, b); }
Op operator|(Term a, Term b) { return binary("stablehlo.or", a, b); }
Op operator^(Term a, Term b) { return binary("stablehlo.xor", a, b); }
Op operator-(Op x) { return unary("stablehlo.negate", x); }
Op operator~(Op x) { return unary("stablehlo.not", x); }
Op shift_right(Op x, int bits) { return binary("stablehlo.shift_right_logical", x, bits); }

Op eq(Term a, Term b) { return compare("EQ", a, b); }
Op ne(Term a, Term b) { return compare("NE", a, b); }
Op operator<(Term a, Term b) { return compare("LT", a, b); }
Op operator<=(Term a, Term b) { return compare("LE", a, b); }
Op operator>(Term a, Term b) { return compare("GT", a, b); }
Op operator>=(Term a, Term b) { return compare("GE", a, b); }

Op select(Op condition, Term if_true, Term if_false) {
  const auto [yes, no] = align("select", if_true, if_false);
  const Dims dims = broadcast_dims(condition.dims(), yes.dims());
  return emit_elementwise(
      "stablehlo.select",
      {broadcast_to(condition, dims), broadcast_to(yes, dims), broadcast_to(no, dims)},
      yes.dtype());
}

Op maximum(Term a, Term b) { return binary("stablehlo.maximum", a, b); }
Op minimum(Term a, Term b) { return binary("stablehlo.minimum", a, b); }
Op pow(Term base, Term exponent) { return binary("stablehlo.power", base, exponent); }
Op exp(Op x) { return unary("stablehlo.exponential", x); }
Op log(Op x) { return unary("stablehlo.log", x); }
Op log1p(Op x) { return unary("stablehlo.log_plus_one", x); }
Op sqrt(Op x) { return unary("stablehlo.sqrt", x); }
Op tanh(Op x) { return unary("stablehlo.tanh", x); }
Op floor(Op x) { return is_float(x.dtype()) ? unary("stablehlo.floor", x) : x; }
Op is_nan(Op x) { return ne(x, x); }

Op abs(Op x) {
  return is_inexact(x.dtype()) || is_signed_integer(x.dtype()) ? to_real("stablehlo.abs", x) : x;
}

Op real(Op x) { return is_complex(x.dtype()) ? to_real("stablehlo.real", x) : x; }
Op imag(Op x) { return to_real("stablehlo.imag", x); }

Op complex(Op real_part, Op imaginary_part) {
  const auto [re, im] = align("complex", real_part, imaginary_part);
  const DType dtype = re.dtype() == DType::kF32 ? DType::kC64 : DType::kC128;
  return emit_elementwise("stablehlo.complex", {re, im}, dtype);
}

Op conj(Op x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }

Op convert(Op x, DType dtype) {
  dtype = x.builder().narrowed(dtype);
  if (x.dtype() == dtype) return x;
  if (dtype == DType::kBool) return ne(x, 0);
  if (is_complex(dtype) && !is_complex(x.dtype())) {
    return complex(convert(x, real_of(dtype)), x.builder().real(0, real_of(dtype)));
  }
  if (!is_complex(dtype)) x = real(x);
  if (is_float(x.dtype()) && is_integer(dtype) && dtype != DType::kI32 && size_of(dtype) < 8) {
    x = convert(x, DType::kI64);
  }
  const Op converted = emit_elementwise("stablehlo.convert", {x}, dtype);
  if (!kSaturates && is_float(x.dtype()) && is_signed_integer(dtype)) {
    const double limit = std::ldexp(1.0, static_cast<int>(8 * size_of(dtype)) - 1);
    return select(x < limit, converted, lowest(x.builder(), dtype));
  }
  return converted;
}

Op in_float64(Op x) {
  x.builder().needs_doubles = true;
  return convert(x, DType::kF64);
}

Op opaque(Op x) {
  if (x.builder().target.portable) return x;
  return x.builder().emit("stablehlo.optimization_barrier", {x}, x.type());
}

Op lowest(Builder& builder, DType dtype) {
  if (is_inexact(dtype)) return builder.real(-HUGE_VAL, dtype);
  const uint64_t sign_bit = uint64_t{1} << (8 * size_of(dtype) - 1);
  return builder.integer(is_signed_integer(dtype) ? static_cast<int64_t>(sign_bit) : 0, dtype);
}

Op highest(Builder& builder, DType dtype) {
  return is_inexact(dtype) ? builder.real(HUGE_VAL, dtype) : ~lowest(builder, dtype);
}

}  // namespace torch_pjrt::hlo
