#pragma once

#include <algorithm>

#include "base/cache_key.h"
#include "base/type.h"

namespace torch_pjrt::ir {

// How a tensor lies in its storage, apart from its offset, which may change from call to call.
struct Geometry {
  Geometry(DType dtype, Dims sizes, Dims strides);
  static Geometry contiguous(const Type& type);

  Type type() const { return {dtype, sizes}; }
  // The strides of a result's memory: its own if it is dense, else row-major ones.
  Dims stored_strides() const { return dense ? strides : contiguous(type()).strides; }
  bool is_stored_row_major() const { return std::ranges::is_sorted(stored_order); }
  // Whether this one is dense, and a result like `other` would have each element in the same bytes.
  bool lies_like(const Geometry& other) const {
    return dense && sizes == other.sizes && stored_order == other.stored_order &&
           size_of(dtype) == size_of(other.dtype);
  }
  void append_to(CacheKey& key) const;

  DType dtype;
  Dims sizes;
  Dims strides;
  // Bytes from the first element to the end of the last.
  int64_t extent = 0;
  // Whether the elements fill the extent, each place once.
  bool dense = true;
  // A result is kept with its axes in this order: that of memory if dense, else unchanged.
  Dims stored_order;
  Type stored;
};

}  // namespace torch_pjrt::ir
