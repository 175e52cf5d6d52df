#include "trace/cut.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace torch_pjrt::trace {
namespace {

void append_type(CacheKey& key, const Type& type) {
  key.push_back(static_cast<int64_t>(type.dtype));
  append_list(key, type.dims);
}

// Returns which nodes have an effect and can still run.
std::vector<bool> spread_failures(Cut& cut) {
  const ir::Graph& graph = cut.graph;
  const auto has_failed = [](const Cut::Input& input) { return input.value->error != nullptr; };
  if (std::ranges::none_of(cut.inputs, has_failed)) return graph.effects();
  std::vector<bool> effects;
  std::vector<std::exception_ptr> errors(graph.result_count);
  for (const ir::Node& node : graph.nodes) {
    std::exception_ptr error;
    for (ir::Ref ref : graph.operands_of(node)) {
      if (!error) error = ir::is_input(ref) ? cut.inputs[~ref].value->error : errors[ref];
    }
    effects.push_back(node.primitive->has_effect() && !error);
    if (!error) continue;
    std::fill(errors.begin() + node.first_result, errors.begin() + node.end_result(), error);
    abandon(graph, node, error);
  }
  std::erase_if(cut.outputs, [&](const Cut::Output& output) {
    if (!errors[output.ref]) return false;
    if (!output.value->settled) output.value->settle({}, errors[output.ref]);
    return true;
  });
  return effects;
}

void mark_live(const Cut& cut, std::vector<bool>& live) {
  std::vector<ir::Ref> outputs;
  for (const Cut::Output& output : cut.outputs) outputs.push_back(output.ref);
  cut.graph.mark_live(outputs, live);
}

bool can_donate(const Cut::Input& input, const Cut::Output& output) {
  return input.donatable && !input.donated_to && !input.value->error &&
         *input.value->type == *output.value->type;
}

// Keeps the live nodes, and the inputs that they read or that an output has overwritten.
void compact(Cut& cut, const std::vector<bool>& live) {
  const ir::Graph old = std::exchange(cut.graph, {});
  const std::vector<Cut::Input> old_inputs = std::exchange(cut.inputs, {});
  std::vector<ir::Ref> new_result(old.result_count, ir::kNoRef);
  std::vector<ir::Ref> new_input(old_inputs.size(), ir::kNoRef);
  const auto renumber = [&](ir::Ref ref, bool read) {
    if (!ir::is_input(ref)) return new_result[ref];
    if (new_input[~ref] == ir::kNoRef) {
      new_input[~ref] = ~static_cast<ir::Ref>(cut.inputs.size());
      cut.inputs.push_back(old_inputs[~ref]);
      cut.inputs.back().read = read;
    }
    return new_input[~ref];
  };
  cut.graph.reserve_like(old);
  cut.inputs.reserve(old_inputs.size());
  std::vector<ir::Ref> operands;
  for (size_t i = 0; i < old.nodes.size(); ++i) {
    if (!live[i]) continue;
    const ir::Node& node = old.nodes[i];
    operands.clear();
    for (ir::Ref ref : old.operands_of(node)) operands.push_back(renumber(ref, true));
    ir::Ref next = cut.graph.append(node.primitive, operands, old.scalars_of(node), node.site);
    for (ir::Ref ref = node.first_result; ref < node.end_result(); ++ref) new_result[ref] = next++;
  }
  for (Cut::Output& output : cut.outputs) {
    output.ref = renumber(output.ref, true);
    const ir::Ref before = output.predecessor;
    const bool usable = before != ir::kNoRef && can_donate(old_inputs[~before], output);
    output.predecessor = usable ? renumber(before, false) : ir::kNoRef;
  }
}

void pair_donations(Cut& cut) {
  std::vector<size_t> unpaired;
  for (size_t i = 0; i < cut.outputs.size(); ++i) {
    const Cut::Output& output = cut.outputs[i];
    if (output.predecessor != ir::kNoRef && can_donate(cut.inputs[~output.predecessor], output)) {
      cut.inputs[~output.predecessor].donated_to = i;
    } else {
      unpaired.push_back(i);
    }
  }
  // The others go to the first outputs of their types.
  const auto type_of = [&](size_t output) {
    const Type& type = *cut.outputs[output].value->type;
    return std::tie(type.dtype, type.dims);
  };
  std::ranges::stable_sort(unpaired, {}, type_of);
  // For the first of each type, how many have been taken.
  std::vector<size_t> taken(unpaired.size() + 1);
  for (Cut::Input& input : cut.inputs) {
    if (!input.donatable || input.donated_to) continue;
    const auto type = std::tie(input.value->type->dtype, input.value->type->dims);
    const auto candidates = std::ranges::equal_range(unpaired, type, {}, type_of);
    size_t& count = taken[candidates.begin() - unpaired.begin()];
    if (count < candidates.size()) input.donated_to = candidates[count++];
  }
}

}  // namespace

void abandon(const ir::Graph& graph, const ir::Node& node, const std::exception_ptr& error) {
  if (!node.primitive->has_effect()) return;
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    node.primitive->abandon(cause.what(), graph.scalars_of(node));
  }
}

void Cut::prepare() {
  std::vector<bool> live = spread_failures(*this);
  mark_live(*this, live);
  compact(*this, live);
  pair_donations(*this);
}

void Cut::prepare_preview() {
  std::vector<bool> live = graph.effects();
  mark_live(*this, live);
  compact(*this, live);
  pair_donations(*this);
}

void Cut::keep_only_what_outputs_need() {
  for (Input& input : inputs) input.donatable = false;
  std::vector<bool> live(graph.nodes.size());
  mark_live(*this, live);
  compact(*this, live);
}

std::exception_ptr Cut::error_of_lost_input() const {
  if (std::ranges::none_of(inputs, [](const Input& input) { return input.value->is_lost; }))
    return nullptr;
  std::vector<bool> live = graph.effects();
  mark_live(*this, live);
  for (size_t i = 0; i < live.size(); ++i) {
    for (ir::Ref ref : graph.operands_of(graph.nodes[i])) {
      if (live[i] && ir::is_input(ref) && inputs[~ref].value->is_lost)
        return inputs[~ref].value->error;
    }
  }
  return nullptr;
}

ir::Computation Cut::computation() const {
  ir::Computation computation{graph};
  for (const Input& input : inputs) {
    const Value& value = *input.value;
    computation.inputs.push_back(
        {*value.type, input.donated_to, value.settled ? value.buffer.sharding() : Sharding()});
  }
  for (const Output& output : outputs)
    computation.outputs.push_back({output.ref, *output.value->type});
  return computation;
}

CacheKey Cut::key() const {
  CacheKey key = {std::ssize(graph.nodes), std::ssize(inputs)};
  key.reserve(graph.nodes.size() + graph.operands.size() + 8 * (inputs.size() + outputs.size()));
  for (const ir::Node& node : graph.nodes) key.push_back(node.primitive->id);
  append_list(key, graph.operands);
  for (const Input& input : inputs) {
    append_type(key, *input.value->type);
    input.value->buffer.sharding().append_to(key);
    key.push_back(input.donated_to ? static_cast<int64_t>(*input.donated_to) : -1);
  }
  for (const Output& output : outputs) {
    append_type(key, *output.value->type);
    key.push_back(output.ref);
  }
  return key;
}

void Cut::fail(const std::exception_ptr& error) {
  for (const ir::Node& node : graph.nodes) abandon(graph, node, error);
  for (const Output& output : outputs) {
    if (!output.value->settled) output.value->settle({}, error);
  }
}

}  // namespace torch_pjrt::trace
