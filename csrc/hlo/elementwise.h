// Elementwise operations. Operands broadcast as in NumPy, but their dtypes must agree.
#pragma once

#include <string_view>

#include "hlo/builder.h"

namespace torch_pjrt::hlo {

// An Op, or a number that takes the dtype of the Op beside it.
struct Term {
  Term(Op value) : op(value) {}          // NOLINT(google-explicit-constructor)
  Term(double value) : number(value) {}  // NOLINT(google-explicit-constructor)
  Op op;
  double number = 0;
};

// `name` includes the dialect, as in "stablehlo.tanh" or "chlo.erf".
Op unary(std::string_view name, Op x);
Op binary(std::string_view name, Term a, Term b);

Op operator+(Term a, Term b);
Op operator-(Term a, Term b);
Op operator*(Term a, Term b);
Op operator/(Term a, Term b);
Op operator%(Term a, Term b);
Op operator&(Term a, Term b);
Op operator|(Term a, Term b);
Op operator^(Term a, Term b);
Op operator-(Op x);
Op operator~(Op x);
Op shift_right(Op x, int bits);

Op eq(Term a, Term b);
Op ne(Term a, Term b);
Op operator<(Term a, Term b);
Op operator<=(Term a, Term b);
Op operator>(Term a, Term b);
Op operator>=(Term a, Term b);
Op select(Op condition, Term if_true, Term if_false);

// Both return NaN if either operand is NaN.
Op maximum(Term a, Term b);
Op minimum(Term a, Term b);
Op pow(Term base, Term exponent);
Op abs(Op x);
Op exp(Op x);
Op log(Op x);
Op log1p(Op x);
Op sqrt(Op x);
Op tanh(Op x);
Op floor(Op x);
Op is_nan(Op x);

Op real(Op x);
Op imag(Op x);
Op complex(Op real_part, Op imaginary_part);
Op conj(Op x);

// Converts as C++ does: nonzero is true, and floats reach narrow integers by wrapping around.
Op convert(Op x, DType dtype);

// For arithmetic that float32 cannot do. Its program keeps float64 on every target.
Op in_float64(Op x);

// Keeps XLA from seeing how a value was made. Else it rewrites arithmetic on a constant in ways
// that round differently, such as dividing by multiplying with its reciprocal.
Op opaque(Op x);

// The identities of maximum and minimum.
Op lowest(Builder& builder, DType dtype);
Op highest(Builder& builder, DType dtype);

}  // namespace torch_pjrt::hlo
