#include "hlo/guards.h"

#include "hlo/broadcast.h"
#include "hlo/loop_shape.h"

namespace torch_pjrt::hlo {
namespace {

// The others are computed as one of these, and a conversion rounds them.
bool is_native_float(DType dtype) { return dtype == DType::kF32 || dtype == DType::kF64; }

}  // namespace

Op rounded_once(Op x) {
  const Op zero = is_native_float(x.dtype()) ? x.builder().unknown_zero(x.dtype()) : Op();
  return zero ? emit_elementwise("stablehlo.add", {x, broadcast_to(zero, x.dims())}, x.dtype()) : x;
}

Op unfolded(Op x) { return x.is_constant() ? unknown_to_llvm(x) : x; }

Op unknown_to_llvm(Op x) {
  if (is_complex(x.dtype()) && x.builder().target.is_xla_cpu) {
    const auto part = [&](const char* name) {
      return unknown_to_llvm(emit_elementwise(name, {x}, real_of(x.dtype())));
    };
    return emit_elementwise("stablehlo.complex", {part("stablehlo.real"), part("stablehlo.imag")},
                            x.dtype());
  }
  const DType bits = x.dtype() == DType::kF32 ? DType::kU32 : DType::kU64;
  const Op zero = is_native_float(x.dtype()) ? x.builder().unknown_zero(bits) : Op();
  if (!zero) return x;
  const Op raw = emit_elementwise("stablehlo.bitcast_convert", {x}, bits);
  const Op hidden = emit_elementwise("stablehlo.xor", {raw, broadcast_to(zero, x.dims())}, bits);
  return emit_elementwise("stablehlo.bitcast_convert", {hidden}, x.dtype());
}

Op materialized(Op x) {
  const Builder& builder = x.builder();
  if (!builder.target.is_xla_cpu || (builder.is_in_region() && !builder.is_in_users_loop)) return x;
  const Op stored = x.builder().emit("stablehlo.optimization_barrier", {x}, x.type());
  stored.is_linear() = true;
  return stored;
}

}  // namespace torch_pjrt::hlo
