#include "compile/stages.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "compile/boundaries.h"
#include "compile/inlining.h"

namespace torch_pjrt::compile {
namespace {

using ir::Computation;
using ir::Node;
using ir::Ref;

std::vector<size_t> numbers(size_t first, size_t count) {
  std::vector<size_t> all(count);
  std::iota(all.begin(), all.end(), first);
  return all;
}

Stages as_one_stage(const Computation& whole) {
  Stages all{{{.computation = whole,
               .reads = numbers(0, whole.inputs.size()),
               .writes = numbers(whole.inputs.size(), whole.outputs.size()),
               .parameters = numbers(0, whole.parameters.size())}}};
  for (const Computation::Input& input : whole.inputs) {
    if (input.donated_to) all.stages[0].donated.push_back(all.slot_bytes.size());
    all.slot_bytes.push_back(input.type.bytes());
  }
  for (const Computation::Output& output : whole.outputs)
    all.slot_bytes.push_back(output.type.bytes());
  all.first_between = all.slot_bytes.size();
  return all;
}

bool runs_standalone(const Node& node) {
  return node.primitive->kind == ir::Primitive::Kind::kStandalone;
}

bool has_standalone_node(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return runs_standalone(node) || (node.primitive->kind == ir::Primitive::Kind::kCall &&
                                     has_standalone_node(node.primitive->body->graph));
  });
}

// The CPU plugin copies a weight before updating it in place, if the backward pass reads it in the
// same program. Returns the position after the last such reader of a large array, or zero.
size_t end_of_old_readers(const Computation& whole) {
  constexpr int64_t kSmallestBytes = 1 << 20;
  const ir::Graph& graph = whole.graph;
  std::vector<size_t> after_last_read(whole.inputs.size());
  size_t end = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (Ref ref : graph.operands_of(graph.nodes[i])) {
      if (!ir::is_input(ref)) continue;
      const Computation::Input& input = whole.inputs[~ref];
      if (!input.donated_to || input.type.bytes() < kSmallestBytes) continue;
      if (is_elementwise(*graph.nodes[i].primitive)) {
        end = std::max(end, after_last_read[~ref]);
      } else {
        after_last_read[~ref] = i + 1;
      }
    }
  }
  return end;
}

// Divides a computation at given boundaries. A value that crosses one gets a slot.
class Division {
 public:
  Division(Computation whole, std::vector<size_t> boundaries)
      : whole_(std::move(whole)), boundaries_(std::move(boundaries)) {
    for (size_t i = 0; i < whole_.inputs.size(); ++i)
      add_slot(~static_cast<Ref>(i), whole_.inputs[i].type);
    for (const Computation::Output& output : whole_.outputs) add_slot(output.ref, output.type);
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      for (Ref ref : graph_.operands_of(graph_.nodes[i])) {
        last_reader_[ref] = i;
        if (!slots_.contains(ref) && stage_making(ref) != stage_of(i))
          add_slot(ref, graph_.result(ref));
      }
    }
    for (size_t i = 0; i < whole_.inputs.size(); ++i) {
      if (const std::optional<size_t> output = whole_.inputs[i].donated_to)
        hand_on(~static_cast<Ref>(i), whole_.outputs[*output].ref);
    }
  }

  Stages stages() const {
    Stages all{.first_between = whole_.inputs.size() + whole_.outputs.size()};
    std::vector<std::optional<size_t>> last_stage(types_.size());
    for (size_t i = 0; i < boundaries_.size(); ++i) {
      all.stages.push_back(stage_between(i == 0 ? 0 : boundaries_[i - 1], boundaries_[i]));
      for (size_t slot : all.stages[i].reads) last_stage[slot] = i;
    }
    all.slot_types = types_;
    all.slot_refs.resize(types_.size());
    for (const auto& [ref, slot] : slots_) all.slot_refs[slot] = ref;
    for (size_t slot = 0; slot < types_.size(); ++slot) {
      all.slot_bytes.push_back(types_[slot].bytes());
      if (const std::optional<size_t> last = last_stage[slot]; last && !is_output(slot))
        all.stages[*last].finished.push_back(slot);
    }
    return all;
  }

 private:
  void add_slot(Ref ref, const Type& type) {
    slots_[ref] = types_.size();
    types_.push_back(type);
  }
  bool is_output(size_t slot) const { return slot - whole_.inputs.size() < whole_.outputs.size(); }
  size_t stage_of(size_t node) const {
    return std::ranges::upper_bound(boundaries_, node) - boundaries_.begin();
  }
  size_t stage_making(Ref ref) const { return stage_of(graph_.maker_of(ref)); }

  // Whether a standalone node makes or reads the value. Then its type is that node's to choose.
  bool is_for_standalone_node(Ref ref) const {
    const auto reader = last_reader_.find(ref);
    return runs_standalone(graph_.nodes[graph_.maker_of(ref)]) ||
           (reader != last_reader_.end() && runs_standalone(graph_.nodes[reader->second]));
  }

  // The array of the same size that the last reader of `ref` makes: most likely its next value.
  std::optional<Ref> successor_of(Ref ref, const Type& type) const {
    const auto reader = last_reader_.find(ref);
    if (reader == last_reader_.end()) return std::nullopt;
    const Node& node = graph_.nodes[reader->second];
    if (node.primitive->results.size() != 1 || is_for_standalone_node(node.first_result))
      return std::nullopt;
    const Type& made = node.primitive->results[0].stored;
    return made.dtype == type.dtype && made.numel() == type.numel()
               ? std::optional(node.first_result)
               : std::nullopt;
  }

  // Turns one donation of the whole into donations within stages, which are all that XLA knows.
  //
  // Take a gradient that accumulates: g1 = g0 + a in one stage, and g2 = g1 + b in a later one.
  // Giving g0's buffer straight to g2 would leave it idle meanwhile, and g1 would need another. So
  // the chain of successors is followed, and each that has a slot takes the buffer of the one
  // before: g0 -> g1 -> g2. The chain stops at a value that has another use for its buffer, or
  // that is still read after the output's stage. If the last holder is read after that stage too,
  // the output cannot have its buffer, and gets a new one.
  void hand_on(Ref input, Ref output) {
    const Type type = types_[slots_.at(input)];
    const size_t last = stage_making(output);
    Ref donor = input;
    for (std::optional<Ref> next = successor_of(input, type); next && stage_making(*next) < last;
         next = successor_of(*next, type)) {
      const auto slot = slots_.find(*next);
      if (slot == slots_.end()) continue;  // It stays inside its stage.
      if (is_output(slot->second) || donors_.contains(*next) ||
          stage_of(last_reader_.at(*next)) > last)
        break;
      types_[slot->second] = type;  // A buffer is only reused for its own shape.
      donors_[*next] = std::exchange(donor, *next);
    }
    const auto reader = last_reader_.find(donor);
    if (reader == last_reader_.end() || stage_of(reader->second) <= last) donors_[output] = donor;
  }

  // Inputs and parameters are numbered as they are met, so that equal stages have equal texts.
  Stage stage_between(size_t begin, size_t end) const {
    const Ref first = graph_.nodes[begin].first_result;
    Stage stage{.first_node = begin};
    Computation& part = stage.computation;
    std::map<Ref, Ref> inputs;
    const auto renamed = [&](Ref ref) {
      if (ref >= first) return ref - first;
      const auto [input, is_new] = inputs.try_emplace(ref, ~static_cast<Ref>(inputs.size()));
      if (is_new) {
        stage.reads.push_back(slots_.at(ref));
        part.inputs.push_back({types_[stage.reads.back()]});
      }
      return input->second;
    };
    for (const Node& node : std::span(graph_.nodes).subspan(begin, end - begin)) {
      std::vector<Ref> operands;
      for (Ref ref : graph_.operands_of(node)) operands.push_back(renamed(ref));
      part.graph.append(node.primitive, operands, graph_.scalars_of(node), node.site);
    }
    const auto end_of_made = slots_.lower_bound(first + part.graph.result_count);
    for (auto made = slots_.lower_bound(first); made != end_of_made; ++made) {
      if (const auto donor = donors_.find(made->first); donor != donors_.end()) {
        const Ref input = renamed(donor->second);
        part.inputs[~input].donated_to = part.outputs.size();
        stage.donated.push_back(slots_.at(donor->second));
      }
      stage.writes.push_back(made->second);
      part.outputs.push_back({renamed(made->first), types_[made->second]});
    }
    renumber_parameters(stage);
    return stage;
  }

  static void renumber_parameters(Stage& stage) {
    std::map<uint32_t, uint32_t> own;
    for (ir::Scalar& scalar : stage.computation.graph.scalars) {
      if (!scalar.parameter) continue;
      const auto [number, is_new] = own.try_emplace(*scalar.parameter, own.size());
      if (is_new) {
        stage.parameters.push_back(number->first);
        stage.computation.parameters.push_back(scalar.dtype);
      }
      scalar.parameter = number->second;
    }
  }

  Computation whole_;
  const ir::Graph& graph_ = whole_.graph;
  std::vector<size_t> boundaries_;
  std::map<Ref, size_t> slots_;
  std::vector<Type> types_;
  std::map<Ref, size_t> last_reader_;
  // For a result, the array whose buffer it gets.
  std::map<Ref, Ref> donors_;
};

}  // namespace

bool Stage::is_standalone() const { return runs_standalone(computation.graph.nodes[0]); }

MemoryNeed Stages::memory_need(const Dims& scratch_bytes) const {
  std::vector<int64_t> bytes = slot_bytes;
  MemoryNeed need;
  int64_t growth = 0;
  int64_t between = 0;  // The part of the growth that is no output.
  const auto release = [&](size_t slot) {
    growth -= bytes[slot];
    between -= slot >= first_between ? bytes[slot] : 0;
    bytes[slot] = 0;
  };
  for (size_t i = 0; i < stages.size(); ++i) {
    std::ranges::for_each(stages[i].donated, release);
    for (size_t slot : stages[i].writes) {
      growth += bytes[slot];
      between += slot >= first_between ? bytes[slot] : 0;
    }
    need.bytes = std::max(need.bytes, growth + scratch_bytes[i]);
    need.scratch_bytes = std::max(need.scratch_bytes, between + scratch_bytes[i]);
    for (size_t slot : stages[i].finished) {
      if (slot >= first_between) release(slot);
    }
  }
  return need;
}

Stages divide_into_stages(const Computation& whole, const CompileOptions& options) {
  size_t length = 0;
  for (const Node& node : whole.graph.nodes) length += node.primitive->length;
  const bool parts_updates = options.target.cpu_kernels && end_of_old_readers(whole) != 0;
  const bool may_stay_whole = !parts_updates && !has_standalone_node(whole.graph);
  if (may_stay_whole && length <= options.longest_stage) return as_one_stage(whole);
  // A shorter body, such as a decomposition's, gains from staying in one stage.
  constexpr int64_t kShortestInlined = 16;
  Computation inlined = inline_calls(whole, kShortestInlined);
  const size_t count = inlined.graph.nodes.size();
  // One that is only a little too long would gain nothing.
  if (may_stay_whole && count - count / 3 <= options.longest_stage) return as_one_stage(whole);
  return divide_inlined(std::move(inlined), options);
}

Stages divide_inlined(Computation inlined, const CompileOptions& options) {
  const bool parts_updates = options.target.cpu_kernels || options.target.has_shard_kernels;
  std::vector<size_t> boundaries = choose_boundaries(
      inlined.graph, options.longest_stage, parts_updates ? end_of_old_readers(inlined) : 0);
  return Division(std::move(inlined), std::move(boundaries)).stages();
}

}  // namespace torch_pjrt::compile
