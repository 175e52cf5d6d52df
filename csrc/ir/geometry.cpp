#include "ir/geometry.h"

#include <algorithm>
#include <utility>

namespace torch_pjrt::ir {
namespace {

bool is_row_major(const Dims& sizes, const Dims& strides) {
  int64_t inside = 1;
  for (size_t axis = sizes.size(); axis-- > 0; inside *= sizes[axis]) {
    if (sizes[axis] != 1 && strides[axis] != inside) return false;
  }
  return true;
}

}  // namespace

Geometry::Geometry(DType dtype, Dims sizes_in, Dims strides_in)
    : dtype(dtype), sizes(std::move(sizes_in)), strides(std::move(strides_in)) {
  const int64_t rank = std::ssize(sizes);
  stored_order = range(0, rank);
  if (is_row_major(sizes, strides)) {  // The usual case needs no sorting.
    extent = product(sizes) * size_of(dtype);
  } else if (product(sizes) != 0) {
    Dims moving = range(0, rank);
    std::erase_if(moving, [&](int64_t axis) { return sizes[axis] == 1; });
    Dims by_stride = moving;
    std::ranges::stable_sort(by_stride, std::greater<>(), [&](int64_t i) { return strides[i]; });
    int64_t elements = 1;
    for (auto axis = by_stride.rbegin(); axis != by_stride.rend(); ++axis) {
      dense = dense && strides[*axis] == elements;
      elements += (sizes[*axis] - 1) * strides[*axis];
    }
    extent = elements * size_of(dtype);
    for (size_t i = 0; dense && i < moving.size(); ++i) stored_order[moving[i]] = by_stride[i];
  }
  stored = {dtype, pick(sizes, stored_order)};
}

Geometry Geometry::contiguous(const Type& type) {
  Dims strides(type.dims.size(), 1);
  for (int64_t axis = type.rank() - 2; axis >= 0; --axis) {
    strides[axis] = strides[axis + 1] * type.dims[axis + 1];
  }
  return {type.dtype, type.dims, strides};
}

void Geometry::append_to(CacheKey& key) const {
  key.push_back(static_cast<int64_t>(dtype));
  append_list(key, sizes);
  for (size_t i = 0; i < sizes.size(); ++i) key.push_back(sizes[i] == 1 ? 0 : strides[i]);
}

}  // namespace torch_pjrt::ir
