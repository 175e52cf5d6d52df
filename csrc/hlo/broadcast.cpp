#include "hlo/broadcast.h"

#include <algorithm>
#include <stdexcept>

#include "base/text.h"
#include "hlo/reshape.h"

namespace torch_pjrt::hlo {

Op full(Builder& builder, const Type& type, double value) {
  return broadcast_to(builder.real(value, type.dtype), type.dims);
}

Dims broadcast_dims(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast_dims(b, a);
  Dims out = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = out[a.size() - b.size() + i];
    if (size == 1) size = b[i];
  }
  return out;
}

Op broadcast_in_dim(Op x, const Dims& dims, const Dims& axes) {
  if (x.dims() == dims && std::ranges::is_sorted(axes)) return x;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (axes.at(axis) < 0 || (x.dim(axis) != 1 && x.dim(axis) != dims.at(axes[axis]))) {
      throw std::invalid_argument(
          str_cat("cannot broadcast [", join(x.dims()), "] to [", join(dims), "]"));
    }
  }
  if (x.builder().target.partitions != 0 && std::ranges::is_sorted(axes)) {
    const std::vector<Dims> own = unmerged_sizes(x);
    if (const Dims parts = concatenated(own); parts != x.dims()) {
      std::vector<Dims> groups;
      for (int64_t size : dims) groups.push_back({size});
      for (int64_t axis = 0; axis < x.rank(); ++axis) {
        if (x.dim(axis) != 1) groups[axes[axis]] = own[axis];
      }
      return reshape(
          broadcast_in_dim(reshape(x, parts), concatenated(groups), parts_of(groups, axes)), dims);
    }
  }
  const Op result = x.builder().emit("stablehlo.broadcast_in_dim", {x}, {x.dtype(), dims},
                                     "broadcast_dimensions = " + array_attribute(axes));
  result.origin() = Origin{Origin::kBroadcast, x};
  result.is_linear() = x.numel() == 1;
  return result;
}

Op broadcast_to(Op x, const Dims& dims) {
  return broadcast_in_dim(x, dims, range(std::ssize(dims) - x.rank(), std::ssize(dims)));
}

}  // namespace torch_pjrt::hlo
