#include "capture/graph_plan.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <map>

#include "runtime/runtime.h"
#include "trace/capture.h"

namespace torch_pjrt::capture {
namespace {

// The array that covers `bytes` of the tensor's storage. A bool array would not keep their bits.
Type covering(const at::Tensor& tensor, int64_t bytes) {
  const ir::Geometry geometry = tensor::geometry_of(tensor);
  if (geometry.dtype == DType::kBool || bytes % size_of(geometry.dtype) != 0) {
    return {DType::kU8, {bytes}};
  }
  if (geometry.dense && geometry.extent == bytes) return geometry.stored;
  return {geometry.dtype, {bytes / size_of(geometry.dtype)}};
}

CacheKey placement_of(const at::Tensor& tensor) {
  CacheKey words = {tensor.storage_offset(), static_cast<int64_t>(tensor.storage().nbytes()),
                    reinterpret_cast<int64_t>(tensor.storage().unsafeGetStorageImpl())};
  tensor::append_geometry(words, tensor);
  return words;
}

// Whether autograd ties `tensor` to a base, or another of `outputs` to it.
bool is_tracked_view(const at::Tensor& tensor, const Values& outputs) {
  return tensor.is_view() || std::ranges::any_of(outputs, [&](const c10::IValue& other) {
           return other.isTensor() && other.toTensor().is_view() &&
                  other.toTensor()._base().is_same(tensor);
         });
}

size_t position_in(const Values& values, const c10::IValue& wanted) {
  return std::ranges::find_if(values, [&](const c10::IValue& each) { return each.is(wanted); }) -
         values.begin();
}

// A capture of the function, from its stand-ins to its plan.
class GraphPlanner {
 public:
  GraphPlanner(const Values& arguments, const ArgumentLayout& layout)
      : arguments_(arguments), layout_(layout), stand_ins_(arguments) {
    for (const auto& [argument, is_whole] : layout.windows)
      add_operand(arguments[argument].toTensor(), is_whole);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isTensor()) add_stand_in(i);
    }
  }

  const Values& stand_ins() const { return stand_ins_; }

  // A node cannot change an argument's shape or storage, nor write to the host.
  bool has_unrepeatable_change() {
    return std::ranges::any_of(placements_, [&](const auto& entry) {
      const at::Tensor& stand_in = stand_ins_[entry.first].toTensor();
      return placement_of(stand_in) != entry.second ||
             (!is_on_device(arguments_[entry.first]) &&
              capture_.is_changed(tensor::storage_of(stand_in)));
    });
  }

  void plan_writes(WrittenFlags& written) {
    for (size_t window : plan_->reads) {
      trace::Storage& storage = tensor::storage_in(storages_[window]);
      if (!capture_.is_changed(storage)) continue;
      plan_->writes.push_back(window);
      results_.push_back({&storage, window_types_[window]});
    }
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (!is_on_device(arguments_[i]) ||
          std::ranges::count(plan_->writes, layout_.window_of_argument[i]) == 0)
        continue;
      const at::Tensor& stand_in = stand_ins_[i].toTensor();
      if (!stand_in.is_inference() && stand_in._version() != 0)
        plan_->written_arguments.push_back(i);
      written[i] = true;
    }
  }

  // Returns false for an output that no node can give.
  bool plan_outputs(const Values& outputs, bool tracks_views) {
    for (const c10::IValue& output : outputs) {
      if (!output.isTensor()) {
        plan_->outputs.emplace_back(output);
      } else if (const size_t given = position_in(stand_ins_, output); given < stand_ins_.size()) {
        plan_->outputs.emplace_back(GraphPlan::Argument{given});
      } else if (const size_t first = position_in(outputs, output); first < plan_->outputs.size()) {
        plan_->outputs.emplace_back(GraphPlan::Output{first});
      } else if (const at::Tensor& made = output.toTensor(); made.is_xla() && made.has_storage()) {
        plan_->outputs.emplace_back(
            GraphPlan::View{storage_number_of(made), TensorShape(made, 0),
                            tracks_views && is_tracked_view(made, outputs)});
      } else {
        return false;
      }
    }
    return true;
  }

  // The constants go to `outer`, the tape on which the graph is called.
  std::shared_ptr<const GraphPlan> finish(trace::Tape& outer) {
    trace::Capture::Captured captured = capture_.finish(results_);
    plan_->groups = captured.make_groups_parameters();
    plan_->primitive = captured.primitive("a compiled graph");
    plan_->random_keys = captured.random_keys;
    for (const trace::ValuePtr& constant : captured.constants) {
      trace::Storage& storage = plan_->constants.emplace_back(constant->type->bytes(), outer);
      outer.write({&storage, 0}, ir::Geometry::contiguous(*constant->type), constant);
    }
    return plan_;
  }

 private:
  void add_operand(const at::Tensor& first, bool is_whole) {
    const int64_t bytes = is_whole ? static_cast<int64_t>(first.storage().nbytes())
                                   : tensor::geometry_of(first).extent;
    window_types_.push_back(covering(first, bytes));
    storages_.push_back(tensor::new_storage(bytes));
    if (bytes == 0) return;
    plan_->reads.push_back(storages_.size() - 1);
    capture_.add_operand(tensor::storage_in(storages_.back()), window_types_.back());
  }

  void add_stand_in(size_t position) {
    const at::Tensor& given = arguments_[position].toTensor();
    at::Tensor stand_in;
    if (given.is_xla()) {
      const size_t window = layout_.window_of_argument[position];
      stand_in =
          TensorShape(given, layout_.origin_bytes(window, arguments_)).over(storages_[window], 0);
    } else {
      stand_in = tensor::new_tensor(tensor::geometry_of(given));
      capture_.add_scalar(tensor::storage_of(stand_in), tensor::geometry_of(given).dtype);
    }
    placements_[position] = placement_of(stand_in);
    stand_ins_[position] = std::move(stand_in);
  }

  // A storage that is met for the first time becomes a result.
  size_t storage_number_of(const at::Tensor& made) {
    const auto is_its = [&](const c10::Storage& each) { return each.is_alias_of(made.storage()); };
    const size_t number = std::ranges::find_if(storages_, is_its) - storages_.begin();
    if (number < storages_.size()) return number;
    const auto bytes = static_cast<int64_t>(made.storage().nbytes());
    storages_.push_back(made.storage());
    plan_->new_storage_bytes.push_back(bytes);
    if (bytes == 0) return number;
    plan_->writes.push_back(number);
    results_.push_back({&tensor::storage_of(made), covering(made, bytes)});
    return number;
  }

  trace::Capture capture_;
  const Values& arguments_;
  const ArgumentLayout& layout_;
  std::shared_ptr<GraphPlan> plan_ = std::make_shared<GraphPlan>();
  std::vector<c10::Storage> storages_;
  std::vector<Type> window_types_;
  Values stand_ins_;
  // Where each stand-in lay before the function ran.
  std::map<size_t, CacheKey> placements_;
  std::vector<trace::Capture::Result> results_;
};

}  // namespace

std::shared_ptr<const GraphPlan> plan_graph(const Values& arguments, const ArgumentLayout& layout,
                                            const TraceFunction& function, bool tracks_views,
                                            WrittenFlags& written) {
  trace::Tape& outer = runtime::Runtime::get().tape();
  GraphPlanner planner(arguments, layout);
  const std::optional<Values> outputs = function(planner.stand_ins());
  if (!outputs || planner.has_unrepeatable_change()) return nullptr;
  planner.plan_writes(written);
  if (!planner.plan_outputs(*outputs, tracks_views && !c10::InferenceMode::is_enabled()))
    return nullptr;
  return planner.finish(outer);
}

}  // namespace torch_pjrt::capture
