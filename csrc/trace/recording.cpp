#include "trace/recording.h"

#include <map>
#include <set>

namespace torch_pjrt::trace {
namespace {

ir::Ref first_result_at(const ir::Graph& graph, size_t position) {
  return position < graph.nodes.size() ? graph.nodes[position].first_result : graph.result_count;
}

// The values that are held, read by a live node from `position` on, or restored if one is refused.
std::set<ir::Ref> needed_from(const Recording& recording, size_t position) {
  const ir::Graph& graph = recording.whole.graph;
  std::vector<ir::Ref> roots;
  for (const Cut::Output& output : recording.whole.outputs) roots.push_back(output.ref);
  for (const Recording::Change& change : recording.changes) {
    if (change.position > position && change.old && *change.storage != nullptr)
      roots.push_back(change.old_ref);
  }
  std::vector<bool> live = graph.effects();
  graph.mark_live(roots, live);
  std::set<ir::Ref> needed(roots.begin(), roots.end());
  for (size_t i = position; i < graph.nodes.size(); ++i) {
    const std::span<const ir::Ref> operands = graph.operands_of(graph.nodes[i]);
    if (live[i]) needed.insert(operands.begin(), operands.end());
  }
  return needed;
}

}  // namespace

Cut Recording::part(size_t begin, size_t end) const {
  const ir::Graph& graph = whole.graph;
  const std::set<ir::Ref> needed = needed_from(*this, end);
  const ir::Ref first = first_result_at(graph, begin);
  Cut cut{.cause = whole.cause};
  std::map<ir::Ref, ir::Ref> inputs;
  const auto renamed = [&](ir::Ref ref) {
    if (ref >= first) return ref - first;
    const auto [input, is_new] = inputs.try_emplace(ref, ~static_cast<ir::Ref>(cut.inputs.size()));
    if (is_new) {
      cut.inputs.push_back(ir::is_input(ref) ? whole.inputs[~ref] : Cut::Input{results[ref], true});
      if (needed.contains(ref)) cut.inputs.back().donatable = false;
    }
    return input->second;
  };
  for (const ir::Node& node : std::span(graph.nodes).subspan(begin, end - begin)) {
    std::vector<ir::Ref> operands;
    for (ir::Ref ref : graph.operands_of(node)) operands.push_back(renamed(ref));
    cut.graph.append(node.primitive, operands, graph.scalars_of(node), node.site);
  }
  for (ir::Ref ref = first; ref < first_result_at(graph, end); ++ref) {
    if (!needed.contains(ref)) continue;
    const ir::Ref before = results[ref]->predecessor;
    const bool can_reuse = before != ir::kNoRef && whole.inputs[~before].donatable &&
                           whole.inputs[~before].value->buffer;
    cut.outputs.push_back({results[ref], ref - first, can_reuse ? renamed(before) : ir::kNoRef});
  }
  return cut;
}

std::optional<size_t> Recording::middle(size_t begin, size_t end) const {
  size_t position = (begin + end) / 2;
  for (const Transaction& transaction : transactions) {
    if (transaction.begin < position && position < transaction.end)
      position = transaction.begin > begin ? transaction.begin : transaction.end;
  }
  return begin < position && position < end ? std::optional(position) : std::nullopt;
}

void Recording::free_before(size_t position) const {
  const std::set<ir::Ref> needed = needed_from(*this, position);
  for (ir::Ref i = 0; i < std::ssize(whole.inputs); ++i) {
    if (whole.inputs[i].donatable && !needed.contains(~i)) whole.inputs[i].value->buffer.reset();
  }
  for (ir::Ref ref = 0; ref < first_result_at(whole.graph, position); ++ref) {
    if (!needed.contains(ref)) results[ref]->buffer.reset();
  }
}

void Recording::withdraw(const std::exception_ptr& error) {
  whole = {};
  cancel_from(0, error);
}

void Recording::cancel_from(size_t position, const std::exception_ptr& error) {
  std::erase_if(changes, [&](const Change& change) { return change.position <= position; });
  std::erase_if(transactions, [&](const Transaction& each) { return each.end <= position; });
  for (const Change& change : changes) restored.emplace_back(change.old);
  for (const ir::Node& node : std::span(whole.graph.nodes).subspan(position))
    abandon(whole.graph, node, error);
  for (const ValuePtr& value : std::span(results).subspan(first_result_at(whole.graph, position))) {
    if (value->settled) continue;
    value->is_lost = true;
    value->settle({}, error);
  }
  whole = {};
  results.clear();
}

}  // namespace torch_pjrt::trace
