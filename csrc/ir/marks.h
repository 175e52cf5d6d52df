// The primitives by which a user speaks to the partitioner. Shardings are of a view's own axes.
#pragma once

#include "ir/primitive.h"

namespace torch_pjrt::ir {

// (array) -> the same array, divided so. On one device it is only a copy.
PrimitivePtr mark_primitive(const Geometry& view, const Sharding& sharding, int64_t devices);
// (whole) -> each device's shard, as a value of a manual region; and the reverse. Both are even.
PrimitivePtr to_shard_primitive(const Geometry& whole, const Sharding& sharding);
PrimitivePtr from_shard_primitive(const Geometry& shard, const Sharding& sharding);

}  // namespace torch_pjrt::ir
