#include "compile/inlining.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>

#include "ir/storage_primitives.h"

namespace torch_pjrt::compile {
namespace {

bool is_row_major(const ir::Geometry& view) {
  return view.dense && std::ranges::is_sorted(view.stored_order);
}

// Whether the result's bytes are those of the operands, end to end.
bool only_copies(const ir::Primitive& primitive) {
  if (primitive.kind != ir::Primitive::Kind::kConcatenate) return false;
  const ir::Geometry& result = primitive.results[0];
  return (result.sizes.size() == 1 || primitive.operands.size() == 1) && is_row_major(result) &&
         std::ranges::all_of(primitive.operands, [&](const ir::Geometry& operand) {
           return operand.dtype == result.dtype && is_row_major(operand);
         });
}

class Inliner {
 public:
  explicit Inliner(int64_t shortest) : shortest_(shortest) {}

  // Returns the node's results.
  std::vector<ir::Ref> add(const ir::PrimitivePtr& primitive, std::vector<ir::Ref> operands,
                           std::vector<ir::Scalar> scalars, const Site* site) {
    if (primitive->kind == ir::Primitive::Kind::kCall &&
        (primitive->length >= shortest_ || primitive->has_effect()))
      return add_call(*primitive, operands, scalars, site);
    for (size_t i = 0; i < operands.size(); ++i) {
      while (pass_through(primitive->operands[i].dtype, primitive->operands[i].extent, operands[i],
                          scalars[i])) {
      }
    }
    std::vector<ir::Ref> results(primitive->results.size());
    std::iota(results.begin(), results.end(), graph.append(primitive, operands, scalars, site));
    if (only_copies(*primitive)) copies_[results[0]] = graph.nodes.size() - 1;
    return results;
  }

  // Adds every node of `source`, and returns its outputs. `site`, if given, replaces the nodes'
  // own.
  std::vector<ir::Ref> add_all(const ir::Computation& source, const std::vector<ir::Ref>& inputs,
                               std::span<const ir::Scalar> arguments,
                               std::optional<const Site*> site = std::nullopt) {
    std::vector<ir::Ref> made;
    for (const ir::Node& node : source.graph.nodes) {
      std::vector<ir::Ref> operands;
      for (ir::Ref ref : source.graph.operands_of(node))
        operands.push_back(ir::is_input(ref) ? inputs[~ref] : made[ref]);
      std::vector<ir::Scalar> scalars;
      for (const ir::Scalar& scalar : source.graph.scalars_of(node))
        scalars.push_back(scalar.parameter ? arguments[*scalar.parameter] : scalar);
      for (ir::Ref ref : add(node.primitive, operands, scalars, site.value_or(node.site)))
        made.push_back(ref);
    }
    std::vector<ir::Ref> outputs = source.output_refs();
    for (ir::Ref& ref : outputs) ref = made[ref];
    return outputs;
  }

  // Moves each output to the earliest result that has the same bytes and is no other output.
  void skip_copies(std::vector<ir::Ref>& outputs) const {
    std::set<ir::Ref> taken(outputs.begin(), outputs.end());
    for (ir::Ref& output : outputs) {
      const Type type = graph.result(output);
      ir::Scalar offset;
      for (ir::Ref source = output; pass_through(type.dtype, type.bytes(), source, offset);) {
        if (ir::is_input(source) || graph.result(source).bytes() != type.bytes()) break;
        if (graph.result(source).dtype == type.dtype && taken.insert(source).second)
          output = source;
      }
    }
  }

  ir::Graph graph;

 private:
  // A body works on contiguous arrays, so copies go in and out. Reads then pass through most.
  std::vector<ir::Ref> add_call(const ir::Primitive& call, const std::vector<ir::Ref>& operands,
                                const std::vector<ir::Scalar>& scalars, const Site* site) {
    std::vector<ir::Ref> inputs;
    for (size_t i = 0; i < operands.size(); ++i) {
      const ir::Geometry& view = call.operands[i];
      inputs.push_back(add(ir::copy_primitive(view, ir::Geometry::contiguous(view.type())),
                           {operands[i]}, {scalars[i]}, site)[0]);
    }
    std::vector<ir::Ref> results =
        add_all(*call.body, inputs, std::span(scalars).subspan(operands.size()), site);
    for (size_t i = 0; i < results.size(); ++i) {
      const ir::Geometry& view = call.results[i];
      results[i] = add(ir::copy_primitive(ir::Geometry::contiguous(view.type()), view),
                       {results[i]}, {ir::Scalar()}, site)[0];
    }
    return results;
  }

  // Points a read at what a copy has read, if it lies within one of the copy's operands.
  bool pass_through(DType dtype, int64_t extent, ir::Ref& ref, ir::Scalar& offset) const {
    const auto found = copies_.find(ref);
    if (found == copies_.end() || offset.parameter) return false;
    const ir::Node& copy = graph.nodes[found->second];
    const DType copied = copy.primitive->results[0].dtype;
    if (size_of(copied) != size_of(dtype) || (copied == DType::kBool && dtype != copied))
      return false;
    int64_t inset = offset.bits * size_of(dtype);
    size_t piece = 0;
    for (; inset >= copy.primitive->operands[piece].extent; ++piece) {
      inset -= copy.primitive->operands[piece].extent;
    }
    const ir::Scalar& start = graph.scalars_of(copy)[piece];
    if (start.parameter || inset + extent > copy.primitive->operands[piece].extent) return false;
    ref = graph.operands_of(copy)[piece];
    offset.bits = start.bits + inset / size_of(dtype);
    return true;
  }

  int64_t shortest_;
  // The position of each copy's node, by its result.
  std::unordered_map<ir::Ref, size_t> copies_;
};

// Sorts a run of elementwise nodes so that those which share arrays are neighbours.
void group_by_tensor(const ir::Graph& graph, std::span<size_t> run) {
  std::unordered_map<size_t, size_t> leaders;
  const auto leader_of = [&](size_t node) {
    while (leaders[node] != node) node = leaders[node] = leaders[leaders[node]];
    return node;
  };
  std::unordered_map<ir::Ref, size_t> users;
  for (size_t i : run) {
    const ir::Node& node = graph.nodes[i];
    leaders[i] = i;
    for (size_t j = 0; j < node.primitive->operands.size(); ++j) {
      const ir::Ref ref = graph.operands_of(node)[j];
      if (product(node.primitive->operands[j].sizes) == 1 && !users.contains(ref)) continue;
      const size_t theirs = leader_of(users.try_emplace(ref, i).first->second);
      const size_t mine = leader_of(i);
      leaders[std::max(mine, theirs)] = std::min(mine, theirs);
    }
    for (ir::Ref ref = node.first_result; ref < node.end_result(); ++ref) users[ref] = i;
  }
  std::ranges::stable_sort(run, {}, leader_of);
}

// The live nodes, in the order in which they are to run.
std::vector<size_t> order_of(const ir::Graph& graph, const std::vector<ir::Ref>& outputs) {
  std::vector<bool> live = graph.effects();
  graph.mark_live(outputs, live);
  std::vector<size_t> order;
  for (size_t i = 0; i < live.size(); ++i) {
    if (live[i]) order.push_back(i);
  }
  const auto may_move = [&](size_t i) { return is_elementwise(*graph.nodes[i].primitive); };
  for (auto end = order.begin(); end != order.end();) {
    const auto begin = std::find_if(end, order.end(), may_move);
    end = std::find_if_not(begin, order.end(), may_move);
    group_by_tensor(graph, {begin, end});
  }
  return order;
}

ir::Graph reordered(const ir::Graph& old, std::vector<ir::Ref>& outputs) {
  ir::Graph graph;
  std::vector<ir::Ref> renamed(old.result_count);
  for (size_t i : order_of(old, outputs)) {
    const ir::Node& node = old.nodes[i];
    std::vector<ir::Ref> operands;
    for (ir::Ref ref : old.operands_of(node))
      operands.push_back(ir::is_input(ref) ? ref : renamed[ref]);
    std::iota(renamed.begin() + node.first_result, renamed.begin() + node.end_result(),
              graph.append(node.primitive, operands, old.scalars_of(node), node.site));
  }
  for (ir::Ref& ref : outputs) ref = renamed[ref];
  return graph;
}

}  // namespace

bool is_elementwise(const ir::Primitive& primitive) {
  if (primitive.has_effect() || primitive.kind == ir::Primitive::Kind::kFence ||
      primitive.results.empty())
    return false;
  const int64_t count = primitive.results[0].stored.numel();
  const auto has_count = [&](const ir::Geometry& view) { return product(view.sizes) == count; };
  return count > 1 && std::ranges::all_of(primitive.results, has_count) &&
         std::ranges::all_of(primitive.operands, [&](const ir::Geometry& view) {
           return has_count(view) || product(view.sizes) == 1;
         });
}

ir::Computation inline_calls(const ir::Computation& computation, int64_t shortest) {
  std::vector<ir::Ref> inputs;
  while (inputs.size() < computation.inputs.size())
    inputs.push_back(~static_cast<ir::Ref>(inputs.size()));
  std::vector<ir::Scalar> parameters;
  for (DType dtype : computation.parameters)
    parameters.push_back({.dtype = dtype, .parameter = parameters.size()});
  Inliner inliner(shortest);
  std::vector<ir::Ref> refs = inliner.add_all(computation, inputs, parameters);
  inliner.skip_copies(refs);
  ir::Computation inlined{reordered(inliner.graph, refs), computation.inputs, computation.outputs,
                          computation.parameters};
  for (size_t i = 0; i < refs.size(); ++i) inlined.outputs[i].ref = refs[i];
  return inlined;
}

}  // namespace torch_pjrt::compile
