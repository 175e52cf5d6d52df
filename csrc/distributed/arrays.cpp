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

pjrt::Buffer joined_operands(const ir::Evaluation& call, DType dtype) {
  const Parts parts(call.operand_geometries.begin(), call.operand_geometries.end());
  pjrt::Buffer whole = pjrt::Buffer::allocate(joined_type(parts, dtype).bytes());
  std::byte* next = whole.data();
  for (size_t i = 0; i < parts.size(); ++i) {
    const ir::Geometry& part = parts[i];
    ir::copy_strided(next, ir::Geometry::contiguous(part.type()).strides, call.operands[i].data,
                     part.strides, part.sizes, size_of(dtype));
    next += part.stored.bytes();
  }
  return whole;
}

std::function<void(const std::byte*)> result_splitter(ir::Evaluation& call) {
  std::vector<std::byte*> places;
  while (places.size() < call.results.size()) places.push_back(call.allocate(places.size()));
  return [places, parts = call.result_geometries](const std::byte* next) {
    for (size_t i = 0; i < parts.size(); ++i) {
      const ir::Geometry& part = parts[i];
      ir::copy_strided(places[i], part.stored_strides(), next,
                       ir::Geometry::contiguous(part.type()).strides, part.sizes,
                       size_of(part.dtype));
      next += part.stored.bytes();
    }
  };
}

}  // namespace torch_pjrt::distributed
