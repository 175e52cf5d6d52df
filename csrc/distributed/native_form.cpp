#include "distributed/native_form.h"

#include <algorithm>

#include "base/text.h"
#include "hlo/arrays.h"
#include "hlo/elementwise.h"
#include "ir/views.h"

namespace torch_pjrt::distributed {
namespace {

using hlo::Op;
using hlo::Ops;
using ir::reinterpret;
using transport::Kind;
using transport::Reduction;

// Plugins have no bitwise reductions, multiply no complex numbers, and may drop NaN when comparing.
bool is_beyond_plugins(Reduction reduction, DType dtype) {
  if (reduction == Reduction::kNone) return false;
  if (reduction >= Reduction::kAnd || dtype == DType::kBool) return true;
  if (reduction >= Reduction::kMin) return is_float(dtype);
  return reduction == Reduction::kProduct && is_complex(dtype);
}

DType bits_of(DType dtype) {
  const int64_t size = size_of(real_of(dtype));
  if (size <= 2) return size == 1 ? DType::kU8 : DType::kU16;
  return size == 4 ? DType::kU32 : DType::kU64;
}

// As in the transport, half types are rounded once and an average does not wrap around. NCCL has
// no arithmetic on 16-bit integers.
DType accumulator_of(Reduction reduction, DType dtype, bool keeps_halves) {
  if (keeps_halves && is_half(dtype)) return dtype;
  if (!is_integer(dtype)) return math_type_of(real_of(dtype));
  if (reduction != Reduction::kAverage) return size_of(dtype) < 4 ? DType::kI32 : dtype;
  return is_signed_integer(dtype) ? DType::kI64 : DType::kU64;
}

Op combine(Reduction reduction, Op a, Op b) {
  const bool is_logical = a.dtype() == DType::kBool;
  switch (reduction) {
    case Reduction::kProduct:
      return is_logical ? a & b : a * b;
    case Reduction::kMin:
      return is_logical ? a & b : minimum(a, b);
    case Reduction::kMax:
      return is_logical ? a | b : maximum(a, b);
    case Reduction::kAnd:
      return a & b;
    case Reduction::kOr:
      return a | b;
    case Reduction::kXor:
      return a ^ b;
    default:
      return is_logical ? a | b : a + b;
  }
}

Op padded(Op row, int64_t width) {
  return pad(row, row.builder().integer(0, row.dtype()), {0}, {width - row.numel()});
}

}  // namespace

NativeForm::NativeForm(const transport::Collective& collective, int64_t rank, int64_t ranks,
                       bool keeps_halves)
    : collective_(collective),
      ranks_(ranks),
      folds_(is_beyond_plugins(collective.reduction, collective.dtype)),
      reduces_(collective.reduction != Reduction::kNone && !folds_),
      wire_(reduces_ ? accumulator_of(collective.reduction, collective.dtype, keeps_halves)
                     : bits_of(collective.dtype)),
      sent_(collective.counts),
      kept_(collective.counts) {
  const Kind kind = collective.kind;
  if (kind == Kind::kAllToAll) {
    primitive_ = Primitive::kAllToAll;
    kept_ = collective.received_counts;
  } else if (kind == Kind::kAllGather || kind == Kind::kGather) {
    primitive_ = Primitive::kAllGather;
    sent_ = {collective.counts[rank]};
  } else if (kind == Kind::kReduceScatter || kind == Kind::kScatter) {
    primitive_ = folds_ ? Primitive::kAllToAll : Primitive::kReduceScatter;
    kept_ = {collective.counts[rank]};
  } else {
    primitive_ = folds_ ? Primitive::kAllGather : Primitive::kAllReduce;
  }
  // A root's bits are added to the others' zeros.
  if ((kind == Kind::kBroadcast || kind == Kind::kScatter) && wire_ == DType::kU16) {
    wire_ = DType::kU32;
  }
  const int64_t numbers = is_complex(collective.dtype) ? 2 : 1;
  for (Dims* counts : {&sent_, &kept_}) {
    for (int64_t& count : *counts) count *= numbers;
  }
  width_ = numbers *
           std::ranges::max(joined(joined({1}, collective.counts), collective.received_counts));
}

Type NativeForm::sent_type(int64_t width) const { return {wire_, {std::ssize(sent_) * width}}; }

Type NativeForm::received_type(int64_t width) const {
  const bool from_each = primitive_ == Primitive::kAllGather || primitive_ == Primitive::kAllToAll;
  return {wire_, {(from_each ? ranks_ : 1) * width}};
}

Op NativeForm::to_wire(Op part) const {
  const DType dtype = collective_.dtype;
  return convert(flatten(reinterpret(part, reduces_ ? real_of(dtype) : bits_of(dtype))), wire_);
}

Op NativeForm::from_wire(Op flat) const {
  const DType dtype = collective_.dtype;
  if (collective_.reduction == Reduction::kAverage) {
    flat = convert(flat, math_type_of(wire_));
    flat = flat / opaque(flat.builder().integer(ranks_, flat.dtype()));
  }
  return flatten(reinterpret(convert(flat, reduces_ ? real_of(dtype) : bits_of(dtype)), dtype));
}

Op NativeForm::pack(hlo::Builder& builder, const Ops& parts) const {
  if (parts.empty()) return hlo::full(builder, sent_type(width_), 0);
  Ops pieces;
  for (Op part : parts) pieces.push_back(to_wire(part));
  const Op whole = concatenate(pieces, 0);
  if (whole.type() == sent_type(width_)) return whole;
  Ops rows;
  int64_t start = 0;
  for (int64_t count : sent_) {
    rows.push_back(count == 0 ? hlo::full(builder, {wire_, {width_}}, 0)
                              : padded(slice_axis(whole, 0, start, count), width_));
    start += count;
  }
  return concatenate(rows, 0);
}

Op NativeForm::exchange(Op sent, const Dims& replicas) const {
  hlo::Builder& builder = sent.builder();
  const Type result = received_type(sent.numel() / std::ssize(sent_));
  const std::string groups = str_cat("replica_groups = dense<[[", join(replicas), "]]> : tensor<1x",
                                     replicas.size(), "xi64>");
  if (primitive_ == Primitive::kAllGather) {
    return builder.emit("stablehlo.all_gather", {sent}, result,
                        groups + ", all_gather_dim = 0 : i64");
  }
  if (primitive_ == Primitive::kAllToAll) {
    return builder.emit("stablehlo.all_to_all", {sent}, result,
                        str_cat(groups, ", split_dimension = 0 : i64, concat_dimension = 0 : i64, ",
                                "split_count = ", ranks_, " : i64"));
  }
  const std::string reduction = builder.region({{wire_, {}}, {wire_, {}}}, [&](const Ops& pair) {
    return Ops{combine(collective_.reduction, pair[0], pair[1])};
  });
  if (primitive_ == Primitive::kAllReduce) {
    return builder.emit("stablehlo.all_reduce", {sent}, result, groups, reduction);
  }
  return builder.emit("stablehlo.reduce_scatter", {sent}, result,
                      groups + ", scatter_dimension = 0 : i64", reduction);
}

// In the order of the ranks, so that each gets the same bits.
Op NativeForm::fold(Op rows) const {
  Op total;
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    const Op row = convert(from_wire(slice_axis(rows, 0, rank * width_, kept_[0])),
                           math_type_of(collective_.dtype));
    total = total ? combine(collective_.reduction, total, row) : row;
  }
  return convert(total, collective_.dtype);
}

Ops NativeForm::unpack(Op received, const Parts& parts) const {
  if (parts.empty()) return {};
  if (folds_) return split_array(fold(received), parts);
  if (std::ranges::count(kept_, width_) == std::ssize(kept_)) {
    return split_array(from_wire(received), parts);
  }
  Ops rows;
  for (int64_t row = 0; row < std::ssize(kept_); ++row) {
    if (kept_[row] != 0) rows.push_back(slice_axis(received, 0, row * width_, kept_[row]));
  }
  return split_array(from_wire(concatenate(rows, 0)), parts);
}

void NativeForm::check_portable() const {
  if (collective_.kind == Kind::kAllToAll &&
      std::ranges::count(joined(sent_, kept_), width_) != 2 * ranks_) {
    throw std::invalid_argument("an all_to_all with unequal shares has no portable StableHLO form");
  }
}

Ops NativeForm::write(hlo::Builder& builder, const Ops& operands, const Parts& results,
                      const Dims& replicas) const {
  check_portable();
  return unpack(exchange(pack(builder, operands), replicas), results);
}

Op NativeForm::with_width(Op rows, int64_t width) const {
  const int64_t old = rows.numel() / ranks_;
  const Op zero = rows.builder().integer(0, wire_);
  return flatten(pad(reshape(rows, {ranks_, old}), zero, {0, 0}, {0, width - old}));
}

}  // namespace torch_pjrt::distributed
