#include "capture/compiled_graph.h"

#include <algorithm>

#include "base/metrics.h"
#include "dispatch/lowered_op.h"
#include "tensor/generator.h"
#include "trace/capture.h"

namespace torch_pjrt::capture {
namespace {

// An integer that keeps changing while the shapes do not is a position or a count. Op by op it is
// a scalar of some node, where a primitive for each value would mean a compilation for each.
constexpr int kMostIntegerVariants = 1;

void share_version(const at::Tensor& view, const at::Tensor& base) {
  if (view.is_inference() || base.is_inference()) return;
  view.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
}

// The storages of one call, numbered as its plan has them.
class CallStorages {
 public:
  CallStorages(const GraphPlan& plan, const ArgumentLayout& layout, const Values& arguments) {
    entries_.reserve(layout.windows.size() + plan.new_storage_bytes.size());
    for (size_t i = 0; i < layout.windows.size(); ++i) {
      const at::Tensor& first = arguments[layout.windows[i].argument].toTensor();
      entries_.push_back({first.storage(), layout.origin_bytes(i, arguments), first});
    }
    for (int64_t bytes : plan.new_storage_bytes) entries_.push_back({tensor::new_storage(bytes)});
  }

  std::vector<trace::Place> places_of(const std::vector<size_t>& numbers,
                                      const std::vector<ir::Geometry>& views) const {
    std::vector<trace::Place> places;
    for (size_t number : numbers) {
      const ir::Geometry& view = views[places.size()];
      const Entry& entry = entries_[number];
      places.push_back(
          tensor::place_in(entry.storage, entry.origin_bytes / size_of(view.dtype), view));
    }
    return places;
  }

  at::Tensor tensor_for(const GraphPlan::View& view) {
    auto& [storage, origin_bytes, base] = entries_[view.storage];
    at::Tensor made = view.shape.over(storage, origin_bytes);
    if (!base.defined()) {
      const DType dtype = view.shape.geometry.dtype;
      const Type whole{dtype, {static_cast<int64_t>(storage.nbytes()) / size_of(dtype)}};
      base = view.is_tracked ? tensor::tensor_over(storage, ir::Geometry::contiguous(whole)) : made;
    }
    if (view.is_tracked && made.dtype() == base.dtype() && made.is_conj() == base.is_conj() &&
        made.is_neg() == base.is_neg()) {
      return base.as_strided(made.sizes(), made.strides(), made.storage_offset());
    }
    if (!made.is_same(base)) share_version(made, base);
    return made;
  }

 private:
  struct Entry {
    c10::Storage storage;
    int64_t origin_bytes = 0;
    // The tensor whose version counter the storage's other tensors share.
    at::Tensor base;
  };

  std::vector<Entry> entries_;
};

void record_call(const GraphPlan& plan, const CallStorages& storages,
                 std::vector<ir::Scalar> scalars, const Values& arguments) {
  std::vector<trace::Place> operands = storages.places_of(plan.reads, plan.primitive->operands);
  for (trace::Storage& constant : plan.constants) operands.push_back({&constant, 0});
  for (int64_t i = 0; i < plan.random_keys; ++i)
    scalars.push_back(tensor::random_key_scalar(std::nullopt));
  scalars.insert(scalars.end(), plan.groups.begin(), plan.groups.end());
  dispatch::record_node(plan.primitive, operands, scalars,
                        storages.places_of(plan.writes, plan.primitive->results));
  for (size_t i : plan.written_arguments) {
    const at::Tensor& written = arguments[i].toTensor();
    if (!written.is_inference()) written.unsafeGetTensorImpl()->bump_version();
  }
}

Values outputs_of(const GraphPlan& plan, CallStorages& storages, const Values& arguments) {
  Values outputs;
  outputs.reserve(plan.outputs.size());
  for (const auto& output : plan.outputs) {
    if (const auto* view = std::get_if<GraphPlan::View>(&output)) {
      outputs.emplace_back(storages.tensor_for(*view));
    } else if (const auto* argument = std::get_if<GraphPlan::Argument>(&output)) {
      outputs.push_back(arguments[argument->position]);
    } else if (const auto* earlier = std::get_if<GraphPlan::Output>(&output)) {
      outputs.push_back(outputs[earlier->position]);
    } else {
      outputs.push_back(std::get<c10::IValue>(output));
    }
  }
  return outputs;
}

}  // namespace

CompiledGraph::CompiledGraph(size_t argument_count, bool addresses_storages, bool tracks_views)
    : addresses_storages_(addresses_storages),
      tracks_views_(tracks_views),
      written_(argument_count) {}

std::optional<Values> CompiledGraph::call(const Values& arguments, const TraceFunction& function) {
  TORCH_CHECK(arguments.size() == written_.size(), "a compiled graph expected ", written_.size(),
              " arguments, got ", arguments.size());
  const auto first = std::ranges::find_if(arguments, is_on_device);
  // Without any such argument, "xla" in the graph means the current device, as it does here.
  const DeviceScope scope(first != arguments.end() ? first->toTensor().get_device()
                                                   : current_device);
  std::optional<ArgumentLayout> layout = lay_out(arguments, written_, addresses_storages_);
  if (!layout || trace::Capture::current() != nullptr) return std::nullopt;
  bool traced = false;
  const std::shared_ptr<const GraphPlan> plan = plans_.find_or_make(layout->signature, [&] {
    traced = true;
    const CacheKey rest(layout->signature.begin(),
                        layout->signature.end() - static_cast<int64_t>(layout->integer_count));
    const auto count =
        variants_.find_or_make(rest, [] { return std::make_shared<std::atomic<int>>(); });
    if (*count >= kMostIntegerVariants) return std::shared_ptr<const GraphPlan>();
    std::shared_ptr<const GraphPlan> made =
        plan_graph(arguments, *layout, function, tracks_views_, written_);
    if (made) ++counter("DynamoExtractCompiledGraph");
    ++*count;  // Only now, since a trace that is interrupted must be tried again.
    return made;
  });
  if (!plan) return std::nullopt;
  // Tracing may have revealed a write, and with it that some arguments need to share a window.
  if (traced) return call(arguments, function);
  CallStorages storages(*plan, *layout, arguments);
  record_call(*plan, storages, std::move(layout->scalars), arguments);
  return outputs_of(*plan, storages, arguments);
}

}  // namespace torch_pjrt::capture
