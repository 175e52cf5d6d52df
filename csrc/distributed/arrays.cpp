#include "distributed/arrays.h"

#include <algorithm>

#include "hlo/arrays.h"

namespace torch_pjrt::distributed {

using hlo::Op;
using hlo::Ops;

void Arrays::append_to(CacheKey& key) const {
  key.push_back(std::ssize(operands));
  for (const ir::Geometry& operand : operands) operand.append_to(key);
  for (const ir::Geometry& result : results) result.append_to(key);
}

int64_t count_of(const Parts& parts) {
  int64_t count = 0;
  for (const ir::Geometry& part : parts) count += product(part.sizes);
  return count;
}

Type joined_type(const Parts& parts, DType dtype) {
  return parts.size() == 1 ? parts[0].type() : Type{dtype, {std::max<int64_t>(count_of(parts), 1)}};
}

Op joined_array(hlo::Builder& builder, const Ops& parts, DType dtype) {
  if (parts.empty()) return hlo::full(builder, {dtype, {1}}, 0);
  if (parts.size() == 1) return parts[0];
  Ops flat;
  for (Op part : parts) flat.push_back(flatten(part));
  return concatenate(flat, 0);
}

Ops split_array(Op whole, const Parts& parts) {
  if (parts.size() == 1) return {reshape(whole, parts[0].sizes)};
  Ops pieces;
  int64_t start = 0;
  for (const ir::Geometry& part : parts) {
    pieces.push_back(reshape(slice_axis(whole, 0, start, product(part.sizes)), part.sizes));
    start += product(part.sizes);
  }
  return pieces;
}

}  // namespace torch_pjrt::distributed
