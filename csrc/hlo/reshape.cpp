#include "hlo/reshape.h"

#include <algorithm>
#include <stdexcept>

#include "base/text.h"

namespace torch_pjrt::hlo {

Op reshape(Op x, const Dims& dims) {
  if (x.dims() == dims) return x;
  if (x.numel() != product(dims)) {
    throw std::invalid_argument(
        str_cat("cannot reshape [", join(x.dims()), "] to [", join(dims), "]"));
  }
  x = before_reshape(x);
  if (x.dims() == dims) return x;
  const Op result = x.builder().emit("stablehlo.reshape", {x}, {x.dtype(), dims});
  result.origin() = Origin{Origin::kReshape, x};
  result.is_linear() = x.is_linear();
  return result;
}

Op before_reshape(Op x) { return x.origin().kind == Origin::kReshape ? x.origin().source : x; }

Op flatten(Op x) { return reshape(x, {x.numel()}); }

Op transpose(Op x, const Dims& permutation) {
  if (std::ranges::is_sorted(permutation)) return x;
  if (const Origin& origin = x.origin(); origin.kind == Origin::kTranspose)
    return transpose(origin.source, pick(origin.permutation, permutation));
  const Dims dims = pick(x.dims(), permutation);
  Dims moved = permutation;
  std::erase_if(moved, [&](int64_t axis) { return x.dim(axis) == 1; });
  if (std::ranges::is_sorted(moved)) return reshape(x, dims);
  const Op result = x.builder().emit("stablehlo.transpose", {x}, {x.dtype(), dims},
                                     "permutation = " + array_attribute(permutation));
  result.origin() = Origin{Origin::kTranspose, x, permutation};
  return result;
}

}  // namespace torch_pjrt::hlo
