#include "graph/stages.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "graph/body.h"
#include "graph/boundaries.h"
#include "graph/listing.h"
#include "hlo/arrays.h"

namespace torch_pjrt::graph {
namespace {

constexpr size_t kNever = std::numeric_limits<size_t>::max();

std::vector<size_t> numbers(size_t first, size_t count) {
  std::vector<size_t> all(count);
  std::iota(all.begin(), all.end(), first);
  return all;
}

Stages as_one_stage(const Cut& cut, const ScalarPlan& plan, const CompileOptions& options) {
  Stages whole{{{.text = write_program(cut, plan, options),
                 .reads = numbers(0, cut.inputs.size()),
                 .scalars = numbers(0, plan.sources().size()),
                 .writes = numbers(cut.inputs.size(), cut.outputs.size())}}};
  for (const Cut::Input& input : cut.inputs) {
    if (input.donated_to) whole.stages[0].donated.push_back(whole.slot_bytes.size());
    whole.slot_bytes.push_back(input.value->type->bytes());
  }
  for (const Cut::Output& output : cut.outputs)
    whole.slot_bytes.push_back(output.value->type->bytes());
  return whole;
}

bool has_lone_node(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.pattern->run_alone ||
           (node.pattern->body && has_lone_node(node.pattern->body->graph));
  });
}

// The CPU plugin copies a weight before updating it in place, if the backward pass reads it in the
// same program. Returns the position after the last such reader of a large array, or zero.
size_t end_of_old_readers(const Cut& cut, const Graph& graph) {
  constexpr int64_t kSmallestBytes = 1 << 20;
  std::vector<size_t> after_last_read(cut.inputs.size());
  size_t end = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (Ref ref : graph.operands_of(graph.nodes[i])) {
      if (!is_input(ref)) continue;
      const Cut::Input& input = cut.inputs[~ref];
      if (!input.donated_to || input.value->type->bytes() < kSmallestBytes) continue;
      if (is_elementwise(*graph.nodes[i].pattern)) {
        end = std::max(end, after_last_read[~ref]);
      } else {
        after_last_read[~ref] = i + 1;
      }
    }
  }
  return end;
}

class Division {
 public:
  Division(const Cut& cut, Listing listing, std::vector<size_t> boundaries)
      : cut_(cut), listing_(std::move(listing)), boundaries_(std::move(boundaries)) {
    for (size_t i = 0; i < cut.inputs.size(); ++i)
      add_slot(~static_cast<Ref>(i), *cut.inputs[i].value->type);
    for (size_t i = 0; i < cut.outputs.size(); ++i)
      add_slot(listing_.outputs[i], *cut.outputs[i].value->type);
    const Graph& graph = listing_.graph;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      for (Ref ref : graph.operands_of(graph.nodes[i])) {
        last_reader_[ref] = i;
        if (!slots_.contains(ref) && stage_making(ref) != stage_of(i))
          add_slot(ref, graph.result(ref));
      }
    }
    for (size_t i = 0; i < cut.inputs.size(); ++i) {
      if (const std::optional<size_t> output = cut.inputs[i].donated_to)
        pass_on(~static_cast<Ref>(i), listing_.outputs[*output]);
    }
  }

  Stages write(const CompileOptions& options) const {
    Stages all;
    for (size_t i = 0; i < boundaries_.size(); ++i) {
      all.stages.push_back(write_stage(i == 0 ? 0 : boundaries_[i - 1], boundaries_[i], options));
    }
    std::vector<size_t> last_stage(types_.size(), kNever);
    for (size_t i = 0; i < all.stages.size(); ++i) {
      for (size_t slot : all.stages[i].reads) last_stage[slot] = i;
    }
    for (size_t slot = 0; slot < types_.size(); ++slot) {
      all.slot_bytes.push_back(types_[slot].bytes());
      if (!is_output(slot) && last_stage[slot] != kNever)
        all.stages[last_stage[slot]].finished.push_back(slot);
    }
    return all;
  }

 private:
  void add_slot(Ref ref, const Type& type) {
    slots_[ref] = types_.size();
    types_.push_back(type);
  }
  bool is_output(size_t slot) const { return slot - cut_.inputs.size() < cut_.outputs.size(); }
  size_t stage_of(size_t node) const {
    return std::ranges::upper_bound(boundaries_, node) - boundaries_.begin();
  }
  size_t stage_making(Ref ref) const { return stage_of(listing_.graph.maker_of(ref)); }

  // Its type is that node's to choose, and its buffer is not to be passed on.
  bool is_for_lone_node(Ref ref) const {
    const auto runs_alone = [&](size_t node) {
      return listing_.graph.nodes[node].pattern->run_alone != nullptr;
    };
    const auto reader = last_reader_.find(ref);
    return runs_alone(listing_.graph.maker_of(ref)) ||
           (reader != last_reader_.end() && runs_alone(reader->second));
  }

  // The array of the same size that the last reader of `ref` makes: most likely its next value.
  std::optional<Ref> successor_of(Ref ref, const Type& type) const {
    const auto reader = last_reader_.find(ref);
    if (reader == last_reader_.end()) return std::nullopt;
    const Node& node = listing_.graph.nodes[reader->second];
    if (node.pattern->results.size() != 1 || is_for_lone_node(node.first_result))
      return std::nullopt;
    const Type& made = node.pattern->results[0].stored;
    return made.dtype == type.dtype && made.numel() == type.numel()
               ? std::optional(node.first_result)
               : std::nullopt;
  }

  // Hands the input's buffer to the output, by way of the values that it has in between, as an
  // accumulating gradient does. It cannot if the input is still read after the output is made.
  void pass_on(Ref input, Ref output) {
    const Type type = types_[slots_.at(input)];
    const size_t last = stage_making(output);
    Ref donor = input;
    for (std::optional<Ref> next = successor_of(input, type); next && stage_making(*next) < last;
         next = successor_of(*next, type)) {
      const auto slot = slots_.find(*next);
      if (slot == slots_.end()) continue;
      if (is_output(slot->second) || donors_.contains(*next) ||
          stage_of(last_reader_.at(*next)) > last)
        break;
      types_[slot->second] = type;
      donors_[*next] = std::exchange(donor, *next);
    }
    const auto reader = last_reader_.find(donor);
    if (reader == last_reader_.end() || stage_of(reader->second) <= last) donors_[output] = donor;
  }

  Stage lone_stage(const Node& node) const {
    const auto scalars = listing_.graph.scalars_of(node).subspan(node.pattern->operands.size());
    Stage stage{.alone = node.pattern, .alone_scalars = {scalars.begin(), scalars.end()}};
    for (Ref ref : listing_.graph.operands_of(node)) stage.reads.push_back(slots_.at(ref));
    if (!node.pattern->results.empty() && slots_.contains(node.first_result)) {
      stage.writes.push_back(slots_.at(node.first_result));
    }
    return stage;
  }

  Stage write_stage(size_t begin, size_t end, const CompileOptions& options) const {
    const Graph& graph = listing_.graph;
    if (graph.nodes[begin].pattern->run_alone) return lone_stage(graph.nodes[begin]);
    const Ref first = graph.nodes[begin].first_result;
    Stage stage;
    Cut part;
    const auto value_in = [&](size_t slot) {
      return std::make_shared<Value>(std::make_shared<const Type>(types_[slot]));
    };
    std::map<Ref, Ref> arguments;
    const auto renamed = [&](Ref ref) {
      if (ref >= first) return ref - first;
      const auto [argument, is_new] =
          arguments.try_emplace(ref, ~static_cast<Ref>(part.inputs.size()));
      if (is_new) {
        stage.reads.push_back(slots_.at(ref));
        part.inputs.push_back({value_in(stage.reads.back())});
      }
      return argument->second;
    };
    for (const Node& node : std::span(graph.nodes).subspan(begin, end - begin)) {
      std::vector<Ref> operands;
      for (Ref ref : graph.operands_of(node)) operands.push_back(renamed(ref));
      part.graph.append(node.pattern, operands, graph.scalars_of(node), node.site);
    }
    for (auto made = slots_.lower_bound(first);
         made != slots_.lower_bound(first + part.graph.result_count); ++made) {
      if (const auto donor = donors_.find(made->first); donor != donors_.end()) {
        const Ref argument = renamed(donor->second);
        part.inputs[~argument].donated_to = part.outputs.size();
        stage.donated.push_back(slots_.at(donor->second));
      }
      stage.writes.push_back(made->second);
      part.outputs.push_back({value_in(made->second), renamed(made->first)});
    }
    const ScalarPlan plan(part.graph.scalars, nullptr);
    for (size_t source : plan.sources()) stage.scalars.push_back(part.graph.scalars[source].bits);
    stage.text = write_program(part, plan, options);
    return stage;
  }

  const Cut& cut_;
  Listing listing_;
  std::vector<size_t> boundaries_;
  std::map<Ref, size_t> slots_;
  std::vector<Type> types_;
  std::map<Ref, size_t> last_reader_;
  // For a result, the array whose buffer it gets.
  std::map<Ref, Ref> donors_;
};

}  // namespace

ProgramText write_program(const Cut& cut, const ScalarPlan& plan, const CompileOptions& options) {
  const std::vector<Scalar>& scalars = cut.graph.scalars;
  Emission emission;
  emission.builder.host_kernels = options.host_kernels;
  emission.builder.portable = options.portable;
  emission.builder.for_cpu = options.for_cpu && !options.portable;
  emission.source_lines = options.source_lines;
  hlo::Builder& builder = emission.builder;
  hlo::Ops inputs;
  for (const Cut::Input& input : cut.inputs) {
    inputs.push_back(builder.parameter(*input.value->type, input.donated_to));
  }
  hlo::Ops moving;
  for (size_t source : plan.sources()) {
    moving.push_back(builder.parameter({scalars[source].dtype, {}}));
  }
  const auto scalar_at = [&](size_t position) {
    const std::optional<size_t> input = plan.input_for(position);
    return input ? moving[*input] : constant_of(builder, scalars[position]);
  };
  std::vector<Ref> refs;
  for (const Cut::Output& output : cut.outputs) refs.push_back(output.ref);
  hlo::Ops results = cut.graph.emit(emission, inputs, scalar_at, refs);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = reshape(results[i], cut.outputs[i].value->type->dims);
  }
  if (emission.error_word) results.push_back(emission.error_word);
  return {builder.finish(results), std::move(emission.errors), builder.kernel_bytes};
}

Stages divide_into_stages(const Cut& cut, const ScalarPlan& plan, const CompileOptions& options) {
  size_t length = 0;
  for (const Node& node : cut.graph.nodes) length += node.pattern->length;
  const bool parts_updates = options.host_kernels && end_of_old_readers(cut, cut.graph) != 0;
  const bool may_stay_whole = !parts_updates && !has_lone_node(cut.graph);
  if (may_stay_whole && length <= options.longest_stage) return as_one_stage(cut, plan, options);
  Listing listing = list_ops(cut, plan);
  const size_t count = listing.graph.nodes.size();
  // A cut that is only a little too long would gain nothing.
  if (may_stay_whole && count - count / 3 <= options.longest_stage)
    return as_one_stage(cut, plan, options);
  std::vector<size_t> boundaries = choose_boundaries(
      listing, options.longest_stage, parts_updates ? end_of_old_readers(cut, listing.graph) : 0);
  return Division(cut, std::move(listing), std::move(boundaries)).write(options);
}

}  // namespace torch_pjrt::graph
