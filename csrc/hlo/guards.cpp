#include "hlo/guards.h"

#include "hlo/arrays.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::hlo {
namespace {

// The others are computed as one of these, and a conversion rounds them.
bool is_native_float(DType dtype) { return dtype == DType::kF32 || dtype == DType::kF64; }

}  // namespace

Op rounded_once(Op x) {
  const Op zero = is_native_float(x.dtype()) ? x.builder().unknown_zero(x.dtype()) : Op();
  return zero ? binary("stablehlo.add", x, zero) : x;
}

Op unfolded(Op x) { return x.is_constant() ? unknown_to_llvm(x) : x; }

Op unknown_to_llvm(Op x) {
  if (is_complex(x.dtype()) && x.builder().target.is_xla_cpu)
    return complex(unknown_to_llvm(real(x)), unknown_to_llvm(imag(x)));
  const DType bits = x.dtype() == DType::kF32 ? DType::kU32 : DType::kU64;
  const Op zero = is_native_float(x.dtype()) ? x.builder().unknown_zero(bits) : Op();
  return zero ? bitcast(bitcast(x, bits) ^ zero, x.dtype()) : x;
}

Op materialized(Op x) {
  return x.builder().target.is_xla_cpu && !x.builder().is_in_region() ? opaque(x) : x;
}

}  // namespace torch_pjrt::hlo
