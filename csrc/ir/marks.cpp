#include "ir/marks.h"

#include "hlo/partitioning.h"

namespace torch_pjrt::ir {
namespace {

using Marking = Primitive::Marking;

PrimitivePtr with_sharding(Primitive primitive, Marking marking, const Sharding& sharding) {
  primitive.marking = marking;
  primitive.sharding = sharding;
  primitive.is_exact = true;
  CacheKey key = {static_cast<int64_t>(marking)};
  sharding.append_to(key);
  return intern(std::move(primitive), key);
}

Primitive::Lower crossing(hlo::Op (*cross)(hlo::Op, const Sharding&), const Sharding& sharding) {
  return [=](LoweringContext& context, const hlo::Ops& operands, const hlo::Ops& /*scalars*/) {
    if (context.builder.target.partitions == 0)
      throw std::invalid_argument("a manual region has a form only in a partitioned program");
    return hlo::Ops{cross(operands[0], sharding)};
  };
}

}  // namespace

PrimitivePtr mark_primitive(const Geometry& view, const Sharding& sharding, int64_t devices) {
  const auto lower = [=](LoweringContext&, const hlo::Ops& operands, const hlo::Ops&) {
    return hlo::Ops{constrained(operands[0], sharding)};
  };
  const auto copy = [](Evaluation& call) { return call.overwrite(0, 0) != nullptr; };
  return with_sharding({.name = "mark_sharding",
                        .operands = {view},
                        .results = {view},
                        .lower = lower,
                        .evaluate = copy},
                       devices > 1 ? Marking::kConstraint : Marking::kNone,
                       sharding.transposed(view.stored_order));
}

PrimitivePtr to_shard_primitive(const Geometry& whole, const Sharding& sharding) {
  return with_sharding({.name = "enable_manual_sharding",
                        .operands = {whole},
                        .results = {Geometry::contiguous(sharding.shard_type(whole.type()))},
                        .lower = crossing(hlo::to_shard, sharding)},
                       Marking::kToShard, sharding);
}

PrimitivePtr from_shard_primitive(const Geometry& shard, const Sharding& sharding) {
  Type whole = shard.type();
  for (int64_t axis = 0; axis < whole.rank(); ++axis) whole.dims[axis] *= sharding.tiles(axis);
  return with_sharding({.name = "disable_manual_sharding",
                        .operands = {shard},
                        .results = {Geometry::contiguous(whole)},
                        .lower = crossing(hlo::from_shard, sharding)},
                       Marking::kFromShard, sharding);
}

}  // namespace torch_pjrt::ir
