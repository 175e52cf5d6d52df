#include "device/recipe.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "device/tensor.h"

namespace torch_pjrt::device {
namespace {

using hlo::Op;
using hlo::Ops;

// Beyond this the CPU's kernel would take too long, and the meta kernel is asked first.
constexpr int64_t kLargestProbeBytes = int64_t{256} << 20;

// A place that the node writes.
struct Target {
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

  Ops operator()(graph::Emission& emission, const Ops& operands, const Ops& scalars) const {
    Ops tensors(tensor_count);
    for (size_t i = 0; i < reads.size(); ++i) tensors[reads[i]] = operands[i];
    ops::Call call(signature, emission, tensors, scalars);
    Ops values = results_of(call);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = targets[i].fit(values[i]);
      if (const std::optional<size_t> kept = targets[i].kept; kept && call.is_refused())
        values[i] = select(call.is_refused(), tensors[*kept], values[i]);
    }
    return values;
  }

  const ops::Lowering* lowering;
  ops::Signature signature;
  size_t tensor_count;
  std::vector<size_t> reads;
  std::vector<Target> targets;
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

// Lowers the call once into a scratch program, to learn what it reads and what else it writes.
graph::TemplatePtr make_template(BoundLowering bound, const Arguments& arguments,
                                 const std::vector<graph::Geometry>& geometries, Recipe& recipe) {
  graph::Emission scratch;
  Ops tensors;
  for (const at::Tensor* tensor : arguments.tensors) {
    tensors.push_back(scratch.builder.parameter(geometry_of(*tensor).type()));
  }
  Ops scalars;
  for (const graph::Scalar& scalar : arguments.scalars) {
    scalars.push_back(scratch.builder.parameter({scalar.dtype, {}}));
  }
  if (arguments.generator != nullptr) {
    scalars.push_back(scratch.builder.integer(0));
    recipe.random_keys = 1;
  }
  ops::Call call(bound.signature, scratch, tensors, scalars);
  const Ops values = bound.results_of(call);

  graph::Template pattern{.name = bound.signature.op};
  std::vector<bool> is_read = call.tensors_read();
  for (const auto& [tensor, value] : call.mutations()) recipe.writes.push_back(tensor);
  for (size_t i : recipe.writes) {
    const bool is_argument = i < tensors.size();
    pattern.results.push_back(geometries[i]);
    Target target{geometries[i].type(), is_argument && arguments.tensors[i]->is_conj(),
                  is_argument && arguments.tensors[i]->is_neg()};
    target.fit(values[bound.targets.size()]);
    if (is_argument && call.is_refused() && tensors[i].type() == target.type) {
      target.kept = i;
      is_read[i] = true;
    }
    bound.targets.push_back(std::move(target));
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!is_read[i]) continue;
    recipe.reads.push_back(i);
    pattern.operands.push_back(geometry_of(*arguments.tensors[i]));
  }
  if (recipe.writes.empty()) return nullptr;
  pattern.concatenates = bound.lowering->traits.concatenates && !bound.targets[0].conjugated &&
                         !bound.targets[0].negated;
  bound.reads = recipe.reads;
  pattern.emit = std::move(bound);
  return std::make_shared<const graph::Template>(std::move(pattern));
}

}  // namespace

HostRun probe(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
              const ops::Traits& traits) {
  int64_t bytes = 0;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      bytes += static_cast<int64_t>(tensor.nbytes());
      return tensor;
    });
  }
  const auto on_meta = [](const at::Tensor& tensor, const c10::Argument& /*argument*/) {
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
  };
  const auto on_cpu = [&](const at::Tensor& tensor, const c10::Argument& /*argument*/) {
    const int64_t count = geometry_of(tensor).extent / static_cast<int64_t>(tensor.itemsize());
    return at::full({count}, traits.probes_ones ? 1 : 0, tensor.options().device(at::kCPU))
        .as_strided(tensor.sizes(), tensor.strides());
  };
  if (bytes > kLargestProbeBytes) {
    try {
      return {op, values, on_meta, std::nullopt};
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the CPU has the last word.
    }
  }
  try {
    return {op, values, on_cpu, at::detail::createCPUGenerator()};
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("DefaultCPUAllocator") == std::string::npos,
                     "xla out of memory: the tensors of ", op.operator_name(), " are too large");
    throw;
  }
}

void probe_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                   const ops::Traits& traits) {
  AliasedStandIns zeros(
      [](const at::Tensor& bytes) { return at::zeros(bytes.sizes(), at::kByte); });
  const auto stand_in = [&](const at::Tensor& tensor, const c10::Argument& argument) {
    const at::Tensor view = zeros(tensor, argument);
    return traits.probes_ones ? view.fill_(1) : view;
  };
  const HostRun run(op, values, stand_in, at::detail::createCPUGenerator());
}

std::vector<graph::Geometry> plan_returns(const HostRun& run, Recipe& recipe) {
  std::vector<graph::Geometry> geometries;
  for (const HostRun::Pair& pair : run.pairs()) {
    const bool resized = pair.stand_in.sizes() != pair.original.sizes();
    geometries.push_back(geometry_of(resized ? pair.stand_in : pair.original));
    if (resized) recipe.resizes.push_back({geometries.size() - 1, geometries.back()});
  }
  for (const c10::IValue& returned : run.returns()) {
    std::optional<size_t> tensor;
    if (returned.isTensor() && returned.toTensor().defined()) {
      tensor = run.position_of(returned.toTensor()).value_or(geometries.size());
      if (tensor == geometries.size()) {
        geometries.push_back(geometry_of(returned.toTensor()));
        check_supported(geometries.back().dtype);
        recipe.new_tensors.push_back(geometries.back());
      }
    }
    recipe.returns.push_back(tensor);
    if (tensor && geometries[*tensor].extent != 0) recipe.writes.push_back(*tensor);
  }
  return geometries;
}

Recipe make_recipe(const c10::OperatorHandle& op, const ops::Lowering& lowering,
                   const std::vector<Role>& roles, c10::ArrayRef<c10::IValue> values,
                   const Arguments& arguments) {
  try {
    BoundLowering bound{&lowering, describe(op, roles, values), arguments.tensors.size()};
    if (is_refused(lowering.traits, bound.signature)) return {.runs_on_cpu = true};
    Recipe recipe;
    std::tie(recipe.lowest_scalar, recipe.highest_scalar) = range_of(bound.signature.common);
    const auto geometries = plan_returns(probe(op, values, lowering.traits), recipe);
    for (const std::optional<size_t>& tensor : recipe.returns) {
      bound.signature.results.push_back(tensor ? std::optional(geometries[*tensor].type())
                                               : std::nullopt);
    }
    if (!recipe.writes.empty() || recipe.returns.empty()) {
      recipe.pattern = make_template(std::move(bound), arguments, geometries, recipe);
    }
    return recipe;
  } catch (const ops::Unsupported&) {
    return {.runs_on_cpu = true};
  } catch (const std::logic_error& error) {
    TORCH_CHECK(false, op.operator_name(), ": ", error.what());
  }
}

}  // namespace torch_pjrt::device
