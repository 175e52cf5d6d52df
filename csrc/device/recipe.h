// A recipe is all that a later call with the same signature needs. Making one is the slow path.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "device/arguments.h"
#include "device/on_host.h"
#include "device/probe.h"
#include "graph/value.h"

namespace torch_pjrt::device {

// Tensors are numbered: first the call's xla arguments, then the new ones.
struct Recipe {
  struct Resize {
    size_t tensor;
    graph::Geometry geometry;
  };

  bool runs_on_cpu = false;
  std::vector<Resize> resizes;
  std::vector<graph::Geometry> new_tensors;
  std::vector<std::optional<size_t>> returns;

  // Null if no result has any element.
  graph::TemplatePtr pattern;
  std::vector<size_t> reads;
  std::vector<size_t> writes;
  // The operands and scalars that follow the call's own.
  std::vector<graph::Held> constants;
  int64_t random_keys = 0;

  // Whether the CPU has let an out= tensor be one of the inputs.
  std::shared_ptr<std::atomic<bool>> may_write_input = std::make_shared<std::atomic<bool>>();
  // The CPU may refuse a scalar outside this range, which no signature shows.
  double lowest_scalar = 0;
  double highest_scalar = 0;
  // The signs and binary exponents of the scalars with which it has accepted one all the same.
  std::shared_ptr<WordCache<bool>> accepted_scalars = std::make_shared<WordCache<bool>>();
};

// Fills in what the op resizes and returns.
void plan_returns(const CallShapes& shapes, Recipe& recipe);

Recipe make_recipe(const c10::OperatorHandle& op, const ops::Lowering& lowering,
                   const std::vector<Role>& roles, c10::ArrayRef<c10::IValue> values,
                   const Arguments& arguments);

}  // namespace torch_pjrt::device
