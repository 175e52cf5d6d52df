// The template's operands are windows: stretches of the arguments' storages. A tensor normally has
// a window of its own, at an offset that rides on the node. Tensors that share a storage which the
// function writes share a window over all of it, and their offsets are part of the signature.
#include "device/compiled_graph.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <deque>
#include <map>
#include <variant>

#include "device/arguments.h"
#include "device/generator.h"
#include "device/lowered_op.h"
#include "device/tensor.h"
#include "graph/capture.h"
#include "graph/metrics.h"
#include "graph/runtime.h"

namespace torch_pjrt::device {
namespace {

// An integer that keeps changing while the shapes do not is a position or a count. Op by op it
// rides on a node, where a template for each value would mean a compilation for each.
constexpr int kMostIntegerVariants = 1;

// The array that covers `bytes` of the tensor's storage. A bool array would not keep their bits.
Type covering(const at::Tensor& tensor, int64_t bytes) {
  const graph::Geometry geometry = geometry_of(tensor);
  if (geometry.dtype == DType::kBool || bytes % size_of(geometry.dtype) != 0) {
    return {DType::kU8, {bytes}};
  }
  if (geometry.dense && geometry.extent == bytes) return geometry.stored;
  return {geometry.dtype, {bytes / size_of(geometry.dtype)}};
}

Words placement_of(const at::Tensor& tensor) {
  Words words = {tensor.storage_offset(), static_cast<int64_t>(tensor.storage().nbytes()),
                 reinterpret_cast<int64_t>(tensor.storage().unsafeGetStorageImpl())};
  append_geometry(words, tensor);
  return words;
}

bool is_on_device(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().is_xla();
}

// Whether autograd ties `tensor` to a base, or another of `outputs` to it.
bool is_tracked_view(const at::Tensor& tensor, const CompiledGraph::Values& outputs) {
  return tensor.is_view() || std::ranges::any_of(outputs, [&](const c10::IValue& other) {
           return other.isTensor() && other.toTensor().is_view() &&
                  other.toTensor()._base().is_same(tensor);
         });
}

void share_version(const at::Tensor& view, const at::Tensor& base) {
  if (view.is_inference() || base.is_inference()) return;
  view.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
}

}  // namespace

// Geometry and flags, for making a tensor like another over a given storage.
struct TensorShape {
  TensorShape(const at::Tensor& tensor, int64_t origin_bytes)
      : geometry(geometry_of(tensor)),
        offset_bytes(tensor.storage_offset() * size_of(geometry.dtype) - origin_bytes),
        conjugated(tensor.is_conj()),
        negated(tensor.is_neg()) {}

  at::Tensor over(const c10::Storage& storage, int64_t origin_bytes) const {
    const int64_t size = size_of(geometry.dtype);
    TORCH_CHECK((origin_bytes + offset_bytes) % size == 0, "a view as ", name_of(geometry.dtype),
                " must start at a multiple of ", size, " bytes");
    at::Tensor tensor = tensor_over(storage, geometry);
    tensor.unsafeGetTensorImpl()->set_storage_offset((origin_bytes + offset_bytes) / size);
    if (conjugated) tensor._set_conj(true);
    if (negated) tensor._set_neg(true);
    return tensor;
  }

  graph::Geometry geometry;
  int64_t offset_bytes;
  bool conjugated;
  bool negated;
};

struct CompiledGraph::Layout {
  struct Window {
    size_t argument;  // The first that lies in it.
    bool is_whole_storage;
  };

  int64_t origin_bytes(size_t window, const Values& arguments) const {
    const at::Tensor& tensor = arguments[windows[window].argument].toTensor();
    return windows[window].is_whole_storage
               ? 0
               : tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
  }

  // It ends in the values of the integer arguments.
  Words signature;
  size_t integer_count = 0;
  std::vector<Window> windows;
  std::vector<size_t> window_of_argument;
  std::vector<graph::Scalar> scalars;
};

// Storages are numbered: first the windows, then the new ones.
struct CompiledGraph::Plan {
  struct View {
    size_t storage;
    TensorShape shape;
    bool is_tracked;
  };
  struct Argument {
    size_t position;
  };
  struct Output {
    size_t position;
  };

  graph::TemplatePtr pattern;
  std::vector<size_t> reads;
  std::vector<size_t> writes;
  std::vector<int64_t> new_storage_bytes;
  std::vector<std::variant<c10::IValue, View, Argument, Output>> outputs;
  std::vector<size_t> written_arguments;
  mutable std::deque<graph::Storage> constants;
  int64_t random_keys = 0;
};

CompiledGraph::CompiledGraph(size_t argument_count, bool addresses_storages, bool tracks_views)
    : addresses_storages_(addresses_storages),
      tracks_views_(tracks_views),
      written_(argument_count) {}

std::optional<CompiledGraph::Layout> CompiledGraph::lay_out(const Values& arguments) const {
  TORCH_CHECK(arguments.size() == written_.size(), "a compiled graph expected ", written_.size(),
              " arguments, got ", arguments.size());
  struct Sharing {
    int tensors = 0;
    std::optional<size_t> window;
  };
  std::map<const c10::StorageImpl*, Sharing> written;
  const auto storage_at = [&](size_t i) {
    return arguments[i].toTensor().storage().unsafeGetStorageImpl();
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (written_[i] && is_on_device(arguments[i])) written[storage_at(i)];
  }
  for (size_t i = 0; i < arguments.size() && !written.empty(); ++i) {
    if (is_on_device(arguments[i]) && written.contains(storage_at(i)))
      ++written[storage_at(i)].tensors;
  }

  Layout layout{
      .signature = {graph::capture_generation(), c10::InferenceMode::is_enabled(), current_device}};
  Words& signature = layout.signature;
  layout.window_of_argument.resize(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (value.isInt() || value.isBool() || value.isNone()) {
      signature.insert(signature.end(),
                       {value.isInt() ? -1 : -2, value.isBool() ? value.toBool() : -1});
      continue;
    }
    if (!value.isTensor()) return std::nullopt;
    const at::Tensor& tensor = value.toTensor();
    if (tensor._is_zerotensor() || !tensor.has_storage() ||
        tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks)) {
      return std::nullopt;
    }
    if (!tensor.is_xla()) {
      if (!tensor.is_cpu() || tensor.dim() != 0 || tensor.is_complex()) return std::nullopt;
      signature.insert(signature.end(), {-3, static_cast<int64_t>(tensor.scalar_type())});
      layout.scalars.push_back(riding_scalar(tensor.item()));
      continue;
    }
    if (tensor.device() != xla_device()) return std::nullopt;
    const auto sharing = written.find(storage_at(i));
    const bool is_shared = sharing != written.end() && sharing->second.tensors > 1;
    const size_t window =
        is_shared ? sharing->second.window.value_or(layout.windows.size()) : layout.windows.size();
    if (is_shared) sharing->second.window = window;
    const bool is_whole = is_shared || addresses_storages_;
    if (window == layout.windows.size()) layout.windows.push_back({i, is_whole});
    layout.window_of_argument[i] = window;
    signature.push_back(static_cast<int64_t>(window));
    append_geometry(signature, tensor);
    signature.push_back(is_whole ? tensor.storage_offset() : -1);
    if (is_whole) signature.push_back(static_cast<int64_t>(tensor.storage().nbytes()));
  }
  for (const c10::IValue& value : arguments) {
    if (!value.isInt()) continue;
    signature.push_back(value.toInt());
    ++layout.integer_count;
  }
  return layout;
}

std::shared_ptr<const CompiledGraph::Plan> CompiledGraph::make_plan(const Values& arguments,
                                                                    const Layout& layout,
                                                                    const Trace& trace) {
  graph::Tape& real_tape = graph::Runtime::get().tape();
  graph::Capture capture;
  const auto plan = std::make_shared<Plan>();
  std::vector<c10::Storage> storages;
  std::vector<Type> types;
  for (const auto& [argument, is_whole] : layout.windows) {
    const at::Tensor& tensor = arguments[argument].toTensor();
    const int64_t bytes =
        is_whole ? static_cast<int64_t>(tensor.storage().nbytes()) : geometry_of(tensor).extent;
    types.push_back(covering(tensor, bytes));
    storages.push_back(new_storage(bytes));
    if (bytes == 0) continue;
    plan->reads.push_back(storages.size() - 1);
    capture.add_operand(storage_in(storages.back()), types.back());
  }
  Values stand_ins = arguments;
  std::map<size_t, Words> placements;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor()) continue;
    const at::Tensor& tensor = arguments[i].toTensor();
    if (tensor.is_xla()) {
      const size_t window = layout.window_of_argument[i];
      stand_ins[i] =
          TensorShape(tensor, layout.origin_bytes(window, arguments)).over(storages[window], 0);
    } else {
      stand_ins[i] = new_tensor(geometry_of(tensor));
      capture.add_scalar(storage_of(stand_ins[i].toTensor()), geometry_of(tensor).dtype);
    }
    placements[i] = placement_of(stand_ins[i].toTensor());
  }

  const std::optional<Values> outputs = trace(stand_ins);
  if (!outputs) return nullptr;
  for (const auto& [i, before] : placements) {
    const at::Tensor& stand_in = stand_ins[i].toTensor();
    if (placement_of(stand_in) != before) return nullptr;
    if (!is_on_device(arguments[i]) && capture.is_changed(storage_of(stand_in))) return nullptr;
  }
  std::vector<graph::Capture::Result> results;
  for (size_t window : plan->reads) {
    if (!capture.is_changed(storage_in(storages[window]))) continue;
    plan->writes.push_back(window);
    results.push_back({&storage_in(storages[window]), types[window]});
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_on_device(arguments[i]) ||
        std::ranges::count(plan->writes, layout.window_of_argument[i]) == 0)
      continue;
    const at::Tensor& stand_in = stand_ins[i].toTensor();
    if (!stand_in.is_inference() && stand_in._version() != 0) plan->written_arguments.push_back(i);
    written_[i] = true;
  }

  for (const c10::IValue& output : *outputs) {
    const auto position_in = [&](const Values& values) {
      return static_cast<size_t>(
          std::ranges::find_if(values, [&](const c10::IValue& each) { return each.is(output); }) -
          values.begin());
    };
    if (!output.isTensor()) {
      plan->outputs.emplace_back(output);
    } else if (const size_t position = position_in(stand_ins); position < stand_ins.size()) {
      plan->outputs.emplace_back(Plan::Argument{position});
    } else if (position_in(*outputs) < plan->outputs.size()) {
      plan->outputs.emplace_back(Plan::Output{position_in(*outputs)});
    } else if (const at::Tensor& tensor = output.toTensor();
               tensor.is_xla() && tensor.has_storage()) {
      const size_t number = std::ranges::find_if(storages,
                                                 [&](const c10::Storage& each) {
                                                   return each.is_alias_of(tensor.storage());
                                                 }) -
                            storages.begin();
      plan->outputs.emplace_back(Plan::View{
          number, TensorShape(tensor, 0),
          tracks_views_ && !c10::InferenceMode::is_enabled() && is_tracked_view(tensor, *outputs)});
      if (number < storages.size()) continue;
      const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
      storages.push_back(tensor.storage());
      plan->new_storage_bytes.push_back(bytes);
      if (bytes == 0) continue;
      plan->writes.push_back(number);
      results.push_back({&storage_of(tensor), covering(tensor, bytes)});
    } else {
      return nullptr;
    }
  }

  graph::Capture::Captured captured = capture.finish("a compiled graph", results);
  plan->pattern = std::move(captured.pattern);
  plan->random_keys = captured.random_keys;
  for (const graph::ValuePtr& constant : captured.constants) {
    graph::Storage& storage = plan->constants.emplace_back(constant->type->bytes(), real_tape);
    real_tape.write({&storage, 0}, graph::Geometry::contiguous(*constant->type), constant);
  }
  ++graph::counter("DynamoExtractCompiledGraph");
  return plan;
}

std::optional<CompiledGraph::Values> CompiledGraph::call(const Values& arguments,
                                                         const Trace& trace) {
  const auto first = std::ranges::find_if(arguments, is_on_device);
  // Without any such argument, "xla" in the graph means the current device, as it does here.
  const DeviceScope scope(first != arguments.end() ? first->toTensor().get_device()
                                                   : current_device);
  std::optional<Layout> layout = lay_out(arguments);
  if (!layout || graph::Capture::current() != nullptr) return std::nullopt;
  bool traced = false;
  const std::shared_ptr<const Plan> plan = plans_.find_or_make(layout->signature, [&] {
    traced = true;
    const Words rest(layout->signature.begin(),
                     layout->signature.end() - static_cast<int64_t>(layout->integer_count));
    const auto count =
        variants_.find_or_make(rest, [] { return std::make_shared<std::atomic<int>>(); });
    if (*count >= kMostIntegerVariants) return std::shared_ptr<const Plan>();
    std::shared_ptr<const Plan> made = make_plan(arguments, *layout, trace);
    ++*count;  // Only now, since a trace that is interrupted must be tried again.
    return made;
  });
  if (!plan) return std::nullopt;
  // Tracing may have revealed a write, and with it that some arguments need to share a window.
  if (traced) return call(arguments, trace);
  return append(*plan, *layout, arguments);
}

CompiledGraph::Values CompiledGraph::append(const Plan& plan, Layout& layout,
                                            const Values& arguments) {
  // For each storage, a tensor whose version counter its other tensors share.
  std::vector<at::Tensor> bases;
  std::vector<c10::Storage> storages;
  std::vector<int64_t> origins;
  for (size_t i = 0; i < layout.windows.size(); ++i) {
    bases.push_back(arguments[layout.windows[i].argument].toTensor());
    storages.push_back(bases.back().storage());
    origins.push_back(layout.origin_bytes(i, arguments));
  }
  for (int64_t bytes : plan.new_storage_bytes) storages.push_back(new_storage(bytes));
  bases.resize(storages.size());
  origins.resize(storages.size());

  const auto places_of = [&](const std::vector<size_t>& numbers,
                             const std::vector<graph::Geometry>& views) {
    std::vector<graph::Place> places;
    for (size_t number : numbers) {
      const graph::Geometry& view = views[places.size()];
      places.push_back(place_in(storages[number], origins[number] / size_of(view.dtype), view));
    }
    return places;
  };
  std::vector<graph::Place> operands = places_of(plan.reads, plan.pattern->operands);
  for (graph::Storage& constant : plan.constants) operands.push_back({&constant, 0});
  for (int64_t i = 0; i < plan.random_keys; ++i) {
    layout.scalars.push_back(random_key_scalar(std::nullopt));
  }
  record_node(plan.pattern, operands, layout.scalars,
              places_of(plan.writes, plan.pattern->results));
  for (size_t i : plan.written_arguments) {
    const at::Tensor& tensor = arguments[i].toTensor();
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }

  Values outputs;
  outputs.reserve(plan.outputs.size());
  for (const auto& output : plan.outputs) {
    if (const auto* view = std::get_if<Plan::View>(&output)) {
      at::Tensor tensor = view->shape.over(storages[view->storage], origins[view->storage]);
      at::Tensor& base = bases[view->storage];
      if (!base.defined()) {
        const DType dtype = view->shape.geometry.dtype;
        const Type whole{dtype, {static_cast<int64_t>(tensor.storage().nbytes()) / size_of(dtype)}};
        base = view->is_tracked ? tensor_over(tensor.storage(), graph::Geometry::contiguous(whole))
                                : tensor;
      }
      if (view->is_tracked && tensor.dtype() == base.dtype() &&
          tensor.is_conj() == base.is_conj() && tensor.is_neg() == base.is_neg()) {
        tensor = base.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
      } else if (!tensor.is_same(base)) {
        share_version(tensor, base);
      }
      outputs.emplace_back(std::move(tensor));
    } else if (const auto* argument = std::get_if<Plan::Argument>(&output)) {
      outputs.push_back(arguments[argument->position]);
    } else if (const auto* earlier = std::get_if<Plan::Output>(&output)) {
      outputs.push_back(outputs[earlier->position]);
    } else {
      outputs.push_back(std::get<c10::IValue>(output));
    }
  }
  return outputs;
}

}  // namespace torch_pjrt::device
