// A collective has one flat array each way: a node's operands joined, and its results split.
#pragma once

#include "hlo/builder.h"
#include "ir/evaluation.h"
#include "ir/geometry.h"

namespace torch_pjrt::distributed {

using Parts = std::vector<ir::Geometry>;

// None is empty.
struct Arrays {
  Parts operands;
  Parts results;

  void append_to(CacheKey& key) const;
};

int64_t count_of(const Parts& parts);
// XLA removes empty arrays, so one element stands in for none. A lone part keeps its shape.
Type joined_type(const Parts& parts, DType dtype);
hlo::Op joined_array(hlo::Builder& builder, const hlo::Ops& parts, DType dtype);
hlo::Ops split_array(hlo::Op whole, const Parts& parts);

// The same two in the host's memory, for an evaluation: all its operands, and all its results.
pjrt::Buffer joined_operands(const ir::Evaluation& call, DType dtype);
std::function<void(const std::byte*)> result_splitter(ir::Evaluation& call);

}  // namespace torch_pjrt::distributed
