// A call plan is all that a later call with the same signature needs. Making one is the slow path.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/arguments.h"
#include "dispatch/cpu_run.h"
#include "dispatch/probe.h"
#include "trace/value.h"

namespace torch_pjrt::dispatch {

// Tensors are numbered: first the call's xla arguments, then the new ones.
struct CallPlan {
  struct Resize {
    size_t tensor;
    ir::Geometry geometry;
  };

  bool runs_on_cpu = false;
  std::vector<Resize> resizes;
  std::vector<ir::Geometry> new_tensors;
  std::vector<std::optional<size_t>> returns;

  // Null if no result has any element.
  ir::PrimitivePtr primitive;
  std::vector<size_t> reads;
  std::vector<size_t> writes;
  // The operands and scalars that follow the call's own.
  std::vector<trace::Held> constants;
  int64_t random_keys = 0;

  // Whether the CPU has let an out= tensor be one of the inputs.
  std::shared_ptr<std::atomic<bool>> may_write_input = std::make_shared<std::atomic<bool>>();
  // The CPU may refuse a scalar outside this range, which no signature shows.
  double lowest_scalar = 0;
  double highest_scalar = 0;
  // The signs and binary exponents of the scalars with which it has accepted one all the same.
  std::shared_ptr<Cache<bool>> accepted_scalars = std::make_shared<Cache<bool>>();
};

// For tests, before anything is compiled: makes the op's lowering give one too much.
void plant_fault(const std::string& op);

// Fills in what the op resizes and returns.
void plan_returns(const CallShapes& shapes, CallPlan& plan);

CallPlan plan_lowering(const c10::OperatorHandle& op,
                       const std::optional<c10::OperatorHandle>& out_form,
                       const ops::Lowering& lowering, const std::vector<Role>& roles,
                       c10::ArrayRef<c10::IValue> values, const Arguments& arguments);

}  // namespace torch_pjrt::dispatch
