#include "hlo/guards.h"

#include "hlo/broadcast.h"

namespace torch_pjrt::hlo {
namespace {

// The others are computed as one of these, and a conversion rounds them.
bool is_native_float(DType dtype) { return dtype == DType::kF32 || dtype == DType::kF64; }

// The operations of hlo/elementwise.h apply the guards, so these are written without them.
Op unguarded(std::string_view name, const Ops& operands, DType dtype) {
  return operands[0].builder().emit(name, operands, {dtype, operands[0].dims()});
}

}  // namespace

Op rounded_once(Op x) {
  const Op zero = is_native_float(x.dtype()) ? x.builder().unknown_zero(x.dtype()) : Op();
  return zero ? unguarded("stablehlo.add", {x, broadcast_to(zero, x.dims())}, x.dtype()) : x;
}

Op unfolded(Op x) { return x.is_constant() ? unknown_to_llvm(x) : x; }

Op unknown_to_llvm(Op x) {
  if (is_complex(x.dtype()) && x.builder().target.is_xla_cpu) {
    const auto part = [&](const char* name) {
      return unknown_to_llvm(unguarded(name, {x}, real_of(x.dtype())));
    };
    return unguarded("stablehlo.complex", {part("stablehlo.real"), part("stablehlo.imag")},
                     x.dtype());
  }
  const DType bits = x.dtype() == DType::kF32 ? DType::kU32 : DType::kU64;
  const Op zero = is_native_float(x.dtype()) ? x.builder().unknown_zero(bits) : Op();
  if (!zero) return x;
  const Op raw = unguarded("stablehlo.bitcast_convert", {x}, bits);
  const Op hidden = unguarded("stablehlo.xor", {raw, broadcast_to(zero, x.dims())}, bits);
  return unguarded("stablehlo.bitcast_convert", {hidden}, x.dtype());
}

Op materialized(Op x) {
  if (!x.builder().target.is_xla_cpu || x.builder().is_in_region()) return x;
  return unguarded("stablehlo.optimization_barrier", {x}, x.dtype());
}

}  // namespace torch_pjrt::hlo
