// Factorizations and solvers, on batches of matrices. Pivots and failures are told as LAPACK does.
#include <algorithm>

#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

using hlo::triangular_solve;

// The LU factorization here is not blocked, and beyond this LAPACK's is worth ending the program.
constexpr int64_t kLargestLu = 256;

Dims batch_of(Op a) { return pick(a.dims(), range(0, a.rank() - 2)); }
Op adjoint(Op a) { return conj(transposed(a)); }
Op row_numbers(Op a) { return positions(a.builder(), {a.dim(-2), 1}, 0); }
Op column_numbers(Op a) { return positions(a.builder(), {a.dim(-1)}, 0); }
Op lower_part(Op a) { return select(row_numbers(a) >= column_numbers(a), a, 0); }
Op upper_part(Op a) { return select(row_numbers(a) <= column_numbers(a), a, 0); }
Op identity_like(Op a) {
  return broadcast_to(convert(eq(row_numbers(a), column_numbers(a)), a.dtype()), a.dims());
}
Op corner(Op a, int64_t rows, int64_t columns) {
  return slice(a, Dims(a.rank(), 0), joined(batch_of(a), {rows, columns}));
}

Op diagonal(Op a) {
  const int64_t size = std::min(a.dim(-2), a.dim(-1));
  a = corner(a, size, size);
  return reduce_sum(select(eq(row_numbers(a), column_numbers(a)), a, 0), {a.rank() - 1});
}

Op times(Op a, Op b) {
  return dot_general(a, b, {a.rank() - 1}, {b.rank() - 2}, range(0, a.rank() - 2));
}

// Slice `index` along `axis`, which stays, with size one.
Op line_at(Op a, int64_t axis, Op index) {
  axis += a.rank();
  Ops starts(a.rank(), a.builder().integer(0));
  starts[axis] = index;
  return dynamic_slice(a, starts, replaced(a.dims(), axis, {1}));
}

// The position of the first true flag along the last axis, from one; else zero.
Op first_of(Op flags) {
  const Op none = highest(flags.builder(), DType::kI64);
  const Op first = reduce_min(select(flags, column_numbers(flags) + 1, none), {flags.rank() - 1});
  return select(eq(first, none), 0, first);
}

// Swaps row k with each matrix's own row `other`, which is [batch..., 1, 1].
Op swapped_rows(Op a, Op k, Op other) {
  const Op is_other = eq(row_numbers(a), other);
  const Op theirs = keep_axes(reduce_sum(select(is_other, a, 0), {a.rank() - 2}), {a.rank() - 2});
  return select(eq(row_numbers(a), k), theirs, select(is_other, line_at(a, -2, k), a));
}

// Eliminates for as long as there is a matrix that failed and its bad minor is not found.
Op first_bad_minor(Op a, Op failed) {
  hlo::Builder& builder = a.builder();
  const Op count = select(any_of(failed), builder.integer(a.dim(-1)), 0);
  const Op reduced = hlo::for_loop(count, {a}, [&](Op k, const Ops& now) {
    const Op column = line_at(now[0], -1, k);
    const Op rest = (row_numbers(a) > k) & (column_numbers(a) > k);
    return Ops{select(rest, now[0] - column * adjoint(column) / line_at(column, -2, k), now[0])};
  })[0];
  return select(failed, maximum(first_of(~(real(diagonal(reduced)) > 0)), 1), 0);
}

Results cholesky(Call& call) {
  const bool upper = call.flag("upper");
  const Op a = upper ? adjoint(call.tensor("self")) : call.tensor("self");
  if (a.numel() == 0) return {a, call.builder().integer(0)};
  const Op factor = lower_part(hlo::lower_cholesky(a));
  const Op failed = first_of(~(real(diagonal(factor)) > 0)) > 0;
  return {upper ? adjoint(factor) : factor, first_bad_minor(a, failed)};
}

Op cholesky_solve(Op factor, Op b, bool upper) {
  if (upper) factor = adjoint(factor);
  return triangular_solve(adjoint(factor), triangular_solve(factor, b, true), false);
}

Op solve_triangular(Call& call) {
  const Op a = call.tensor("self");
  const Op b = call.tensor("B");
  const bool upper = call.flag("upper");
  const bool unit = call.flag("unitriangular");
  return call.flag("left")
             ? triangular_solve(a, b, !upper, unit)
             : transposed(triangular_solve(transposed(a), transposed(b), upper, unit));
}

Results legacy_triangular_solve(Call& call) {
  const Op a = call.tensor("A");
  const bool flipped = call.flag("transpose");
  return {triangular_solve(flipped ? transposed(a) : a, call.tensor("self"),
                           call.flag("upper") == flipped, call.flag("unitriangular")),
          a};
}

struct Lu {
  static Lu of(Op a) {
    hlo::Builder& builder = a.builder();
    const int64_t size = std::min(a.dim(-2), a.dim(-1));
    const Op none = full(builder, {DType::kI64, joined(batch_of(a), {size})}, 0);
    if (a.numel() == 0) return {a, none};
    const Ops done = hlo::for_loop(builder.integer(size), {a, none}, [&](Op k, const Ops& now) {
      const Op candidates = line_at(now[0], -1, k);
      const Op size_of =
          is_complex(a.dtype()) ? abs(real(candidates)) + abs(imag(candidates)) : abs(candidates);
      const Op sizes = transposed(select(row_numbers(a) >= k, size_of, -1));
      const Op largest = with_last_axis(reduce_max(sizes, {a.rank() - 1}));
      const Op pivot = maximum(first_of(eq(sizes, largest)) - 1, k);
      const Op swapped = swapped_rows(now[0], k, with_last_axis(pivot));
      const Op column = line_at(swapped, -1, k);
      const Op head = line_at(column, -2, k);
      const Op factors = column / select(eq(head, 0), 1, head);
      const Op below = select(column_numbers(a) > k, swapped - factors * line_at(swapped, -2, k),
                              select(eq(column_numbers(a), k), factors, swapped));
      return Ops{select(row_numbers(a) > k, below, swapped),
                 select(eq(column_numbers(none), k), pivot + 1, now[1])};
    });
    return {done[0], done[1]};
  }

  Op info() const { return first_of(eq(diagonal(factors), 0)); }

  // P in A = P L U.
  Op permutation(int64_t rows, DType dtype) const {
    hlo::Builder& builder = pivots.builder();
    Op order =
        positions(builder, joined(pick(pivots.dims(), range(0, pivots.rank() - 1)), {rows, 1}),
                  pivots.rank() - 1);
    if (pivots.numel() != 0) {
      order = hlo::for_loop(builder.integer(pivots.dim(-1)), {order}, [&](Op k, const Ops& now) {
        return Ops{swapped_rows(now[0], k, with_last_axis(line_at(pivots, -1, k)) - 1)};
      })[0];
    }
    return convert(eq(row_numbers(order), transposed(order)), dtype);
  }

  Results unpacked() const {
    const int64_t size = std::min(factors.dim(-2), factors.dim(-1));
    const Op left = corner(factors, factors.dim(-2), size);
    return {permutation(factors.dim(-2), factors.dtype()),
            select(row_numbers(left) > column_numbers(left), left, identity_like(left)),
            upper_part(corner(factors, size, factors.dim(-1)))};
  }

  Op solve(Op b, bool left, bool of_adjoint) const {
    if (!left) return adjoint(solve(adjoint(b), true, !of_adjoint));
    const Dims batch = hlo::broadcast_dims(batch_of(factors), batch_of(b));
    b = broadcast_to(b, joined(batch, {b.dim(-2), b.dim(-1)}));
    const Op p =
        broadcast_to(permutation(b.dim(-2), b.dtype()), joined(batch, {b.dim(-2), b.dim(-2)}));
    if (!of_adjoint)
      return triangular_solve(
          factors, triangular_solve(factors, times(transposed(p), b), true, true), false);
    return times(p, triangular_solve(adjoint(factors), triangular_solve(adjoint(factors), b, true),
                                     false, true));
  }

  // The product of `terms` along the diagonal, negated for an odd number of swaps.
  Op signed_product(Op terms) const {
    const Op flipped = select(eq(pivots, column_numbers(pivots) + 1), terms, -terms);
    return hlo::reduce(flipped, terms.builder().real(1, terms.dtype()), {terms.rank() - 1},
                       std::multiplies<>());
  }

  Op factors;
  Op pivots;
};

Lu given_lu(Call& call) {
  const Op factors = call.tensor(0);
  return {factors, call.checked_indices(call.tensor(1, DType::kI64) - 1, factors.dim(-2)) + 1};
}

Results lu_factor(Call& call) {
  const Lu lu = Lu::of(call.tensor("A"));
  return {lu.factors, lu.pivots, lu.info()};
}

Results inverse(Call& call) {
  const Lu lu = Lu::of(call.tensor("A"));
  return {lu.solve(identity_like(lu.factors), true, false), lu.info()};
}

Results solve(Call& call) {
  const Op a = call.tensor("A");
  const Op b = call.tensor("B");
  const bool is_vector = b.rank() == 1 || b.dims() == joined(batch_of(a), {a.dim(-2)});
  const Lu lu = Lu::of(a);
  return {lu.solve(is_vector ? with_last_axis(b) : b, call.flag("left"), false), lu.factors,
          lu.pivots, lu.info()};
}

// The CPU factors the transpose where that spares it a copy, and the gradient counts on it.
Lu lu_for_determinant(Call& call) {
  const Op a = call.tensor("A");
  return Lu::of(call.operand("A").contiguous && !is_complex(a.dtype()) ? transposed(a) : a);
}

Results determinant(Call& call) {
  const Lu lu = lu_for_determinant(call);
  return {lu.signed_product(diagonal(lu.factors)), lu.factors, lu.pivots};
}

Results log_determinant(Call& call) {
  const Lu lu = lu_for_determinant(call);
  const Op terms = diagonal(lu.factors);
  return {lu.signed_product(unary("stablehlo.sign", terms)),
          reduce_sum(log(abs(terms)), {terms.rank() - 1}), lu.factors, lu.pivots};
}

// The first `columns` columns of the product of the reflections.
Op orthogonal_part(Op reflectors, Op scales, int64_t columns) {
  Dims extra(reflectors.rank(), 0);
  extra.back() = columns - reflectors.dim(-1);
  reflectors =
      pad(reflectors, scales.builder().real(0, scales.dtype()), Dims(extra.size(), 0), extra);
  if (scales.numel() == 0) return identity_like(reflectors);
  return hlo::householder_product(reflectors, scales);
}

Ops reflections_of(Op a) {
  if (a.numel() != 0) return hlo::householder_factors(a);
  return {a, full(a.builder(), {a.dtype(), joined(batch_of(a), {0})}, 0)};
}

Results qr(Call& call) {
  const Ops factors = reflections_of(call.tensor("A"));
  const int64_t rows = call.result(1).dims[factors[0].rank() - 2];
  return {orthogonal_part(factors[0], factors[1], rows),
          upper_part(corner(factors[0], rows, factors[0].dim(-1)))};
}

Op multiply_by_q(Call& call) {
  const Op reflectors = call.tensor(0);
  Op q = orthogonal_part(reflectors, call.tensor(1), reflectors.dim(-2));
  if (call.flag("transpose")) q = adjoint(q);
  return call.flag("left") ? times(q, call.tensor(2)) : times(call.tensor(2), q);
}

}  // namespace

void add_linear_algebra(Table& table) {
  const auto is_unchecked = [](const Signature& call) { return !call.flag("check_errors"); };
  const Traits traits{.complex = true, .probes_ones = true, .accepts = is_unchecked};
  Traits lu = traits;
  lu.accepts = [=](const Signature& call) {
    const Dims& dims = call.type_of("A").dims;
    return is_unchecked(call) && (dims.empty() || dims.back() <= kLargestLu);
  };
  table.add("linalg_cholesky_ex", cholesky, traits);
  table.add(
      "_cholesky_solve_helper",
      [](Call& call) {
        return cholesky_solve(call.tensor("A"), call.tensor("self"), call.flag("upper"));
      },
      traits);
  table.add(
      "cholesky_inverse",
      [](Call& call) {
        return cholesky_solve(call.tensor(0), identity_like(call.tensor(0)), call.flag("upper"));
      },
      traits);
  table.add("linalg_solve_triangular", solve_triangular, traits);
  table.add("triangular_solve", legacy_triangular_solve, traits);
  table.add("linalg_lu_factor_ex", lu_factor, lu);
  table.add("linalg_lu", [](Call& call) { return Lu::of(call.tensor("A")).unpacked(); }, lu);
  table.add("lu_unpack", [](Call& call) { return given_lu(call).unpacked(); }, traits);
  table.add(
      "linalg_lu_solve",
      [](Call& call) {
        return given_lu(call).solve(call.tensor("B"), call.flag("left"), call.flag("adjoint"));
      },
      traits);
  table.add("linalg_inv_ex", inverse, lu);
  table.add("_linalg_solve_ex", solve, lu);
  table.add("_linalg_det", determinant, lu);
  table.add("_linalg_slogdet", log_determinant, lu);
  table.add("linalg_qr", qr, traits);
  table.add("geqrf", [](Call& call) { return Results(reflections_of(call.tensor(0))); }, traits);
  table.add(
      "linalg_householder_product",
      [](Call& call) {
        return orthogonal_part(call.tensor(0), call.tensor(1), call.result().dims.back());
      },
      traits);
  table.add("ormqr", multiply_by_q, traits);
}

}  // namespace torch_pjrt::ops
