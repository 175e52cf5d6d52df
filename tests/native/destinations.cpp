// Plans where DDP's gradients are made, with no buffer and no plugin.
#include "runtime/destinations.h"

#include "expect.h"
#include "ir/storage_primitives.h"

namespace torch_pjrt {

void pjrt::Release::operator()(PJRT_Buffer* /*buffer*/) const noexcept {}

namespace {

using ir::Ref;

// Two gradients are each made and scaled, then joined and summed, into the bucket's buffer.
struct Backward {
  Backward() {
    const Type piece{DType::kF32, {10}};
    const Type bucket{DType::kF32, {20}};
    const auto small = ir::Geometry::contiguous(piece);
    const auto large = ir::Geometry::contiguous(bucket);
    computation.inputs = {{piece}, {bucket, 0}};
    for (size_t i = 0; i < 2; ++i) {
      made.at(i) =
          append(ir::intern({.name = "mm", .operands = {small}, .results = {small}}), {~0});
      scaled.at(i) = append(
          ir::intern(
              {.name = "mul", .operands = {small}, .results = {small}, .works_in_place = true}),
          {made.at(i)});
    }
    joined = append(ir::join_primitive({piece, piece}), {scaled[0], scaled[1]});
    const Ref summed = append(ir::intern({.name = "all_reduce",
                                          .operands = {large},
                                          .results = {large},
                                          .effect = ir::Effect(),
                                          .works_in_place = true}),
                              {joined});
    computation.outputs = {{summed, bucket}};
  }

  Ref append(const ir::PrimitivePtr& primitive, const std::vector<Ref>& operands) {
    const std::vector<ir::Scalar> offsets(operands.size());
    return computation.graph.append(primitive, operands, offsets, nullptr);
  }

  std::vector<runtime::Destination> plan(
      const std::vector<runtime::NodeRange>& compiled = {}) const {
    return plan_destinations(computation, runtime::Lifetimes(computation), compiled);
  }

  ir::Computation computation;
  std::array<Ref, 2> made{};
  std::array<Ref, 2> scaled{};
  Ref joined;
};

void test_gradients_are_made_in_their_bucket() {
  const Backward backward;
  const auto plan = backward.plan();
  expect(plan[backward.joined].donor == ~1);
  for (int64_t i = 0; i < 2; ++i) {
    expect(plan[backward.made.at(i)].joined == backward.joined);
    expect(plan[backward.made.at(i)].place == 40 * i);
    expect(plan[backward.scaled.at(i)].joined == ir::kNoRef);
  }
}

void test_a_gradient_that_is_kept_stays_outside() {
  Backward backward;
  backward.computation.outputs.push_back({backward.made[1], backward.computation.inputs[0].type});
  const auto plan = backward.plan();
  expect(plan[backward.made[1]].joined == ir::kNoRef);
  expect(plan[backward.scaled[1]].joined == backward.joined);
}

void test_nothing_is_planned_through_a_compiled_node() {
  const Backward backward;
  const auto plan = backward.plan({{1, 2}});
  expect(plan[backward.made[0]].joined == ir::kNoRef);
  expect(plan[backward.made[1]].joined == backward.joined);
}

}  // namespace
}  // namespace torch_pjrt

int main() {  // NOLINT(bugprone-exception-escape): that fails the test.
  torch_pjrt::test_gradients_are_made_in_their_bucket();
  torch_pjrt::test_a_gradient_that_is_kept_stays_outside();
  torch_pjrt::test_nothing_is_planned_through_a_compiled_node();
  std::cout << "passed\n";
}
