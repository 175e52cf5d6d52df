#include "graph/listing.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>

#include "graph/body.h"
#include "graph/storage_templates.h"

namespace torch_pjrt::graph {
namespace {

// A shorter body, such as a decomposition's, gains from staying in one stage.
constexpr int64_t kShortestOpened = 16;

bool is_opened(const Template& pattern) {
  return pattern.body && (pattern.length >= kShortestOpened || pattern.abandon);
}

bool is_row_major(const Geometry& view) {
  return view.dense && std::ranges::is_sorted(view.stored_order);
}

// Whether the result's bytes are those of the operands, end to end.
bool only_copies(const Template& pattern) {
  if (!pattern.concatenates) return false;
  const Geometry& result = pattern.results[0];
  return (result.sizes.size() == 1 || pattern.operands.size() == 1) && is_row_major(result) &&
         std::ranges::all_of(pattern.operands, [&](const Geometry& operand) {
           return operand.dtype == result.dtype && is_row_major(operand);
         });
}

class Expansion {
 public:
  // Returns the node's results.
  std::vector<Ref> add(const TemplatePtr& pattern, std::vector<Ref> operands,
                       std::vector<Scalar> scalars, const Site* site) {
    if (is_opened(*pattern)) return open(*pattern, operands, scalars, site);
    for (size_t i = 0; i < operands.size(); ++i) {
      while (pass_through(pattern->operands[i].dtype, pattern->operands[i].extent, operands[i],
                          scalars[i])) {
      }
    }
    std::vector<Ref> results(pattern->results.size());
    std::iota(results.begin(), results.end(), graph.append(pattern, operands, scalars, site));
    if (only_copies(*pattern)) copies_[results[0]] = graph.nodes.size() - 1;
    return results;
  }

  // Moves each output to the earliest result that has the same bytes and is no other output.
  void skip_copies(std::vector<Ref>& outputs) const {
    std::set<Ref> taken(outputs.begin(), outputs.end());
    for (Ref& output : outputs) {
      const Type type = graph.result(output);
      Scalar offset;
      for (Ref source = output; pass_through(type.dtype, type.bytes(), source, offset);) {
        if (is_input(source) || graph.result(source).bytes() != type.bytes()) break;
        if (graph.result(source).dtype == type.dtype && taken.insert(source).second)
          output = source;
      }
    }
  }

  Graph graph;

 private:
  std::vector<Ref> open(const Template& pattern, const std::vector<Ref>& operands,
                        const std::vector<Scalar>& scalars, const Site* site) {
    const Body& body = *pattern.body;
    const std::span own = std::span(scalars).subspan(operands.size());
    std::vector<Ref> inputs;
    for (const auto& [position, dtype] : body.sources) {
      if (dtype) {
        inputs.push_back(add(scalar_template(*dtype), {}, {own[position]}, site)[0]);
        continue;
      }
      const Geometry& view = pattern.operands[position];
      inputs.push_back(add(copy_template(view, Geometry::contiguous(view.type())),
                           {operands[position]}, {scalars[position]}, site)[0]);
    }
    std::vector<Ref> made;
    for (const Node& node : body.graph.nodes) {
      std::vector<Ref> refs;
      for (Ref ref : body.graph.operands_of(node))
        refs.push_back(is_input(ref) ? inputs[~ref] : made[ref]);
      std::vector<Scalar> numbers;
      for (const Scalar& scalar : body.graph.scalars_of(node)) {
        numbers.push_back(scalar.family == kRandomDraw ? own[body.first_key + scalar.bits]
                                                       : Scalar{scalar.bits, scalar.dtype});
      }
      for (Ref ref : add(node.pattern, refs, numbers, site)) made.push_back(ref);
    }
    std::vector<Ref> results;
    for (const Geometry& view : pattern.results) {
      results.push_back(add(copy_template(Geometry::contiguous(view.type()), view),
                            {made[body.outputs[results.size()]]}, {Scalar()}, site)[0]);
    }
    return results;
  }

  // Points a read at what a copy has read, if it lies within one of the copy's operands.
  bool pass_through(DType dtype, int64_t extent, Ref& ref, Scalar& offset) const {
    const auto found = copies_.find(ref);
    if (found == copies_.end() || offset.moves) return false;
    const Node& copy = graph.nodes[found->second];
    const DType copied = copy.pattern->results[0].dtype;
    if (size_of(copied) != size_of(dtype) || (copied == DType::kBool && dtype != copied))
      return false;
    int64_t inset = offset.bits * size_of(dtype);
    size_t piece = 0;
    for (; inset >= copy.pattern->operands[piece].extent; ++piece) {
      inset -= copy.pattern->operands[piece].extent;
    }
    const Scalar& start = graph.scalars_of(copy)[piece];
    if (start.moves || inset + extent > copy.pattern->operands[piece].extent) return false;
    ref = graph.operands_of(copy)[piece];
    offset.bits = start.bits + inset / size_of(dtype);
    return true;
  }

  // The position of each copy's node, by its result.
  std::unordered_map<Ref, size_t> copies_;
};

// Sorts a run of elementwise nodes so that those which share arrays are neighbours.
void gather(const Graph& graph, std::span<size_t> run) {
  std::unordered_map<size_t, size_t> leaders;
  const auto leader_of = [&](size_t node) {
    while (leaders[node] != node) node = leaders[node] = leaders[leaders[node]];
    return node;
  };
  std::unordered_map<Ref, size_t> users;
  for (size_t i : run) {
    const Node& node = graph.nodes[i];
    leaders[i] = i;
    for (size_t j = 0; j < node.pattern->operands.size(); ++j) {
      const Ref ref = graph.operands_of(node)[j];
      if (product(node.pattern->operands[j].sizes) == 1 && !users.contains(ref)) continue;
      const size_t theirs = leader_of(users.try_emplace(ref, i).first->second);
      const size_t mine = leader_of(i);
      leaders[std::max(mine, theirs)] = std::min(mine, theirs);
    }
    for (Ref ref = node.first_result; ref < node.end_result(); ++ref) users[ref] = i;
  }
  std::ranges::stable_sort(run, {}, leader_of);
}

std::vector<size_t> order_of(const Listing& listing) {
  const Graph& graph = listing.graph;
  std::vector<bool> live;
  for (const Node& node : graph.nodes) live.push_back(node.pattern->abandon != nullptr);
  graph.mark_live(listing.outputs, live);
  std::vector<size_t> order;
  for (size_t i = 0; i < live.size(); ++i) {
    if (live[i]) order.push_back(i);
  }
  const auto may_move = [&](size_t i) { return is_elementwise(*graph.nodes[i].pattern); };
  for (auto end = order.begin(); end != order.end();) {
    const auto begin = std::find_if(end, order.end(), may_move);
    end = std::find_if_not(begin, order.end(), may_move);
    gather(graph, {begin, end});
  }
  return order;
}

Listing in_order(const Listing& old, const std::vector<size_t>& order) {
  Listing listing;
  std::vector<Ref> renamed(old.graph.result_count);
  for (size_t i : order) {
    const Node& node = old.graph.nodes[i];
    std::vector<Ref> operands;
    for (Ref ref : old.graph.operands_of(node))
      operands.push_back(is_input(ref) ? ref : renamed[ref]);
    std::iota(renamed.begin() + node.first_result, renamed.begin() + node.end_result(),
              listing.graph.append(node.pattern, operands, old.graph.scalars_of(node), node.site));
  }
  for (Ref ref : old.outputs) listing.outputs.push_back(renamed[ref]);
  return listing;
}

}  // namespace

bool is_elementwise(const Template& pattern) {
  if (pattern.abandon || pattern.is_fence || pattern.results.empty()) return false;
  const int64_t count = pattern.results[0].stored.numel();
  const auto has_count = [&](const Geometry& view) { return product(view.sizes) == count; };
  return count > 1 && std::ranges::all_of(pattern.results, has_count) &&
         std::ranges::all_of(pattern.operands, [&](const Geometry& view) {
           return has_count(view) || product(view.sizes) == 1;
         });
}

Listing list_ops(const Cut& cut, const ScalarPlan& plan) {
  Expansion expansion;
  std::vector<Ref> made;
  for (const Node& node : cut.graph.nodes) {
    std::vector<Ref> operands;
    for (Ref ref : cut.graph.operands_of(node)) operands.push_back(is_input(ref) ? ref : made[ref]);
    std::vector<Scalar> scalars;
    for (const Scalar& scalar : cut.graph.scalars_of(node)) {
      const std::optional<size_t> input = plan.input_for(node.first_scalar + scalars.size());
      scalars.push_back({input ? static_cast<int64_t>(*input) : scalar.bits, scalar.dtype,
                         input.has_value(), /*family=*/1});
    }
    for (Ref ref : expansion.add(node.pattern, operands, scalars, node.site)) made.push_back(ref);
  }
  Listing listing;
  for (const Cut::Output& output : cut.outputs) listing.outputs.push_back(made[output.ref]);
  expansion.skip_copies(listing.outputs);
  listing.graph = std::move(expansion.graph);
  return in_order(listing, order_of(listing));
}

}  // namespace torch_pjrt::graph
