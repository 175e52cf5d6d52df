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
  if (x.builder().target.partitions != 0) {
    const std::vector<Dims> groups = unmerged_sizes(x);
    if (const Dims parts = concatenated(groups); parts != x.dims())
      return reshape(transpose(reshape(x, parts), parts_of(groups, permutation)), dims);
  }
  const Op result = x.builder().emit("stablehlo.transpose", {x}, {x.dtype(), dims},
                                     "permutation = " + array_attribute(permutation));
  result.origin() = Origin{Origin::kTranspose, x, permutation};
  return result;
}

std::vector<Dims> unmerged_sizes(Op x) {
  const bool keeps_apart = x.builder().target.partitions != 0 && x.numel() != 0;
  const Dims earlier = keeps_apart ? before_reshape(x).dims() : Dims();
  std::vector<Dims> groups;
  // An axis reaches from one product of leading sizes to the next.
  int64_t start = 1;
  for (int64_t size : x.dims()) {
    Dims& parts = groups.emplace_back();
    const int64_t end = start * size;
    int64_t boundary = 1;
    for (int64_t each : earlier) {
      boundary *= each;
      if (boundary <= start || boundary >= end || boundary % start != 0 || end % boundary != 0)
        continue;
      parts.push_back(boundary / start);
      start = boundary;
    }
    parts.push_back(size / product(parts));
    start = end;
  }
  return groups;
}

Dims concatenated(const std::vector<Dims>& groups) {
  Dims all;
  for (const Dims& parts : groups) all = joined(all, parts);
  return all;
}

Dims parts_of(const std::vector<Dims>& groups, const Dims& axes) {
  Dims starts = {0};
  for (const Dims& parts : groups) starts.push_back(starts.back() + std::ssize(parts));
  Dims numbers;
  for (int64_t axis : axes) numbers = joined(numbers, range(starts.at(axis), starts.at(axis + 1)));
  return numbers;
}

}  // namespace torch_pjrt::hlo
