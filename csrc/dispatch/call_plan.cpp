#include "dispatch/call_plan.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/process.h"
#include "dispatch/binding.h"
#include "interpret/adam.h"
#include "interpret/small_ops.h"
#include "runtime/runtime.h"
#include "tensor/tensor.h"

namespace torch_pjrt::dispatch {
namespace {

using hlo::Op;
using hlo::Ops;

const NoDestructor<std::string> kFaultyOp;

// A place that the node writes.
struct Destination {
  Type type;
  bool conjugated = false;
  bool negated = false;
  // The argument whose value it keeps if the data makes the call fail.
  std::optional<size_t> kept;

  Op fit(Op value) const {
    value = convert(value, type.dtype);
    value =
        value.numel() == type.numel() ? reshape(value, type.dims) : broadcast_to(value, type.dims);
    if (conjugated) value = conj(value);
    return negated ? -value : value;
  }
};

// A lowering bound to one signature. It outlives the call, and runs again for each program.
struct BoundLowering {
  // The returned values that have elements, then the mutated ones.
  Ops results_of(ops::Call& call) const {
    const Ops returned = lowering->lower(call).values;
    Ops values;
    for (size_t i = 0; i < signature.results.size(); ++i) {
      if (call.wants(i) && call.result(i).numel() != 0) values.push_back(returned.at(i));
    }
    for (const auto& [tensor, value] : call.mutations()) values.push_back(value);
    return values;
  }

  Ops operator()(ir::LoweringContext& context, const Ops& operands, const Ops& scalars) const {
    Ops tensors(tensor_count);
    for (size_t i = 0; i < reads.size(); ++i) tensors[reads[i]] = operands[i];
    ops::Call call(signature, context, tensors, scalars);
    context.builder.precision = signature.precision;
    Ops values = results_of(call);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = destinations[i].fit(values[i]);
      if (signature.op == *kFaultyOp) values[i] = values[i] + 1;
      if (const std::optional<size_t> kept = destinations[i].kept; kept && call.is_refused())
        values[i] = select(call.is_refused(), tensors[*kept], values[i]);
    }
    return values;
  }

  const ops::Lowering* lowering;
  ops::Signature signature;
  size_t tensor_count;
  std::vector<size_t> reads;
  std::vector<Destination> destinations;
};

std::pair<double, double> range_of(DType dtype) {
  const int bits = static_cast<int>(8 * size_of(dtype));
  if (is_signed_integer(dtype)) return {-std::ldexp(1, bits - 1), std::ldexp(1, bits - 1) - 1};
  if (is_integer(dtype)) return {0, std::ldexp(1, bits) - 1};
  if (dtype == DType::kF16) return {-65504, 65504};
  double largest = real_of(dtype) == DType::kF32 ? std::numeric_limits<float>::max() : HUGE_VAL;
  if (dtype == DType::kBF16) largest = std::numeric_limits<c10::BFloat16>::max();
  return {-largest, largest};
}

bool is_refused(const ops::Traits& traits, const ops::Signature& signature) {
  return (is_complex(signature.common) && !traits.complex) ||
         (traits.accepts && !traits.accepts(signature));
}

CallShapes with_new_results(const Arguments& arguments, const std::vector<Type>& types) {
  CallShapes shapes;
  shapes.arguments.resize(arguments.tensors.size());
  for (const at::Tensor* each : arguments.tensors)
    shapes.geometries.push_back(tensor::geometry_of(*each));
  for (const Type& type : types) {
    shapes.returns.emplace_back(shapes.geometries.size());
    shapes.geometries.push_back(ir::Geometry::contiguous(type));
  }
  return shapes;
}

int64_t multiplications_in(const std::vector<ir::Geometry>& geometries) {
  std::vector<double> sizes = {1, 1, 1};
  for (const ir::Geometry& each : geometries)
    sizes.push_back(static_cast<double>(each.stored.numel()));
  std::ranges::sort(sizes, std::greater());
  return static_cast<int64_t>(std::min(std::sqrt(sizes[0] * sizes[1] * sizes[2]), 1e15));
}

void add_tensors(interpret::BoundOp& bound, const Arguments& arguments,
                 const std::vector<ir::Geometry>& geometries, const CallPlan& plan) {
  for (size_t i = 0; i < geometries.size(); ++i) {
    const bool is_argument = i < arguments.tensors.size();
    bound.tensors.push_back({geometries[i], is_argument && arguments.tensors[i]->is_conj(),
                             is_argument && arguments.tensors[i]->is_neg()});
  }
  for (size_t i = 0; i < plan.reads.size(); ++i) bound.tensors[plan.reads[i]].operand = i;
  for (size_t i = 0; i < plan.writes.size(); ++i) bound.tensors[plan.writes[i]].result = i;
  bound.returns = plan.returns;
}

// Lowers the call once into a scratch program, to learn what it reads and what else it writes.
ir::PrimitivePtr make_primitive(BoundLowering bound, interpret::BoundOp evaluate, CacheKey key,
                                const Arguments& arguments,
                                const std::vector<ir::Geometry>& geometries, CallPlan& plan) {
  ir::LoweringContext scratch;
  Ops tensors;
  for (const at::Tensor* tensor : arguments.tensors) {
    tensors.push_back(scratch.builder.parameter(tensor::geometry_of(*tensor).type()));
  }
  Ops scalars;
  for (const ir::Scalar& scalar : arguments.scalars) {
    scalars.push_back(scratch.builder.parameter({scalar.dtype, {}}));
  }
  if (arguments.generator != nullptr) {
    scalars.push_back(scratch.builder.integer(0));
    plan.random_keys = 1;
  }
  ops::Call call(bound.signature, scratch, tensors, scalars);
  const Ops values = bound.results_of(call);

  ir::Primitive primitive{.name = bound.signature.op};
  std::vector<bool> is_read = call.tensors_read();
  if (bound.lowering->traits.reads_all) {
    for (size_t i = 0; i < tensors.size(); ++i) is_read[i] = tensors[i].numel() != 0;
  }
  for (const auto& [tensor, value] : call.mutations()) plan.writes.push_back(tensor);
  for (size_t i : plan.writes) {
    const bool is_argument = i < tensors.size();
    primitive.results.push_back(geometries[i]);
    Destination destination{geometries[i].type(), is_argument && arguments.tensors[i]->is_conj(),
                            is_argument && arguments.tensors[i]->is_neg()};
    destination.fit(values[bound.destinations.size()]);
    if (is_argument && call.is_refused() && tensors[i].type() == destination.type) {
      destination.kept = i;
      is_read[i] = true;
    }
    bound.destinations.push_back(std::move(destination));
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!is_read[i]) continue;
    plan.reads.push_back(i);
    primitive.operands.push_back(tensor::geometry_of(*arguments.tensors[i]));
  }
  if (plan.writes.empty()) return nullptr;
  const Destination& first = bound.destinations[0];
  if (bound.lowering->traits.concatenates && !first.conjugated && !first.negated)
    primitive.kind = ir::Primitive::Kind::kConcatenate;
  evaluate.checks_data = !scratch.errors.empty();
  add_tensors(evaluate, arguments, geometries, plan);
  if (bound.lowering->traits.contracts) primitive.multiplications = multiplications_in(geometries);
  // A float that is on its way into an integer may have more digits than float32.
  primitive.needs_doubles =
      scratch.builder.needs_doubles ||
      (is_integer(first.type.dtype) && size_of(first.type.dtype) >= 4 &&
       std::ranges::count(arguments.scalars, DType::kF64, &ir::Scalar::dtype) != 0);
  primitive.is_exact = bound.lowering->traits.moves_data ||
                       (runtime::Runtime::get().compile_options().target.cpu_kernels &&
                        interpret::bind_adam_kernel(evaluate));
  primitive.works_in_place =
      plan.new_tensors.empty() || (evaluate.is_pointwise && evaluate.out_form);
  evaluate.loop = interpret::loop_for(evaluate, bound.signature.common);
  primitive.evaluate = std::move(evaluate);
  bound.reads = plan.reads;
  primitive.lower = std::move(bound);
  return intern(std::move(primitive), std::move(key));
}

}  // namespace

void plant_fault(const std::string& op) { *kFaultyOp = op; }

void plan_returns(const CallShapes& shapes, CallPlan& plan) {
  for (size_t i = 0; i < shapes.geometries.size(); ++i) {
    if (i >= shapes.arguments.size()) {
      tensor::check_supported(shapes.geometries[i].dtype);
      plan.new_tensors.push_back(shapes.geometries[i]);
    } else if (shapes.arguments[i].is_resized) {
      plan.resizes.push_back({i, shapes.geometries[i]});
    }
  }
  plan.returns = shapes.returns;
  for (const std::optional<size_t>& tensor : shapes.returns) {
    if (tensor && shapes.geometries[*tensor].extent != 0) plan.writes.push_back(*tensor);
  }
}

CallPlan plan_lowering(const c10::OperatorHandle& op,
                       const std::optional<c10::OperatorHandle>& out_form,
                       const ops::Lowering& lowering, const std::vector<Role>& roles,
                       c10::ArrayRef<c10::IValue> values, const Arguments& arguments) {
  CacheKey key = arguments.signature();
  append_list(key, op.operator_name().overload_name);
  try {
    BoundLowering bound{&lowering, describe(op, roles, values), arguments.tensors.size()};
    bound.signature.spatial_rank = lowering.traits.spatial_rank;
    bound.signature.precision = arguments.precision;
    if (is_refused(lowering.traits, bound.signature)) return {.runs_on_cpu = true};
    CallPlan plan;
    std::tie(plan.lowest_scalar, plan.highest_scalar) = range_of(bound.signature.common);
    const CallShapes shapes =
        lowering.traits.result_types
            ? with_new_results(arguments, lowering.traits.result_types(bound.signature))
            : probe(op, values, &lowering.traits);
    const std::vector<ir::Geometry>& geometries = shapes.geometries;
    plan_returns(shapes, plan);
    for (const std::optional<size_t>& tensor : plan.returns) {
      bound.signature.results.push_back(tensor ? std::optional(geometries[*tensor].type())
                                               : std::nullopt);
    }
    if (!plan.writes.empty() || plan.returns.empty()) {
      interpret::BoundOp evaluate = bind_arguments(op, roles, values);
      evaluate.out_form = out_form;
      plan.primitive = make_primitive(std::move(bound), std::move(evaluate), std::move(key),
                                      arguments, geometries, plan);
    }
    if (plan.primitive && plan.primitive->needs_doubles &&
        runtime::Runtime::get().lacks(DType::kF64))
      return {.runs_on_cpu = true};
    return plan;
  } catch (const ops::Unsupported&) {
    return {.runs_on_cpu = true};
  } catch (const std::logic_error& error) {
    TORCH_CHECK(false, op.operator_name(), ": ", error.what());
  }
}

}  // namespace torch_pjrt::dispatch
