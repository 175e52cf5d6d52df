#include "graph/graph.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <utility>

#include "graph/views.h"
#include "hlo/arrays.h"

namespace torch_pjrt::graph {
namespace {

// The values of a graph as it is written, some of them started but not yet finished.
class Values {
 public:
  Values(Emission& emission, const hlo::Ops& inputs, Ref result_count)
      : emission_(emission), inputs_(inputs), results_(result_count) {}

  hlo::Op get(Ref ref) {
    if (is_input(ref)) return inputs_[~ref];
    if (!results_[ref]) {
      finish(std::ranges::find_if(
          unfinished_, [&](const Started& started) { return ref < started.node->end_result(); }));
    }
    return results_[ref];
  }

  void add(const Node& node, hlo::Ops emitted) {
    if (node.pattern->finish) {
      unfinished_.push_back({&node, std::move(emitted)});
    } else {
      store(node, emitted);
    }
  }

  void finish_all() {
    while (!unfinished_.empty()) finish(unfinished_.begin());
  }

 private:
  struct Started {
    const Node* node;
    hlo::Ops state;
  };

  void finish(const std::deque<Started>::iterator& started) {
    store(*started->node, started->node->pattern->finish(emission_, started->state));
    unfinished_.erase(started);
  }

  void store(const Node& node, const hlo::Ops& results) {
    for (size_t i = 0; i < node.pattern->results.size(); ++i) {
      emission_.latest = results_[node.first_result + i] =
          transpose(results.at(i), node.pattern->results[i].stored_order);
    }
  }

  Emission& emission_;
  const hlo::Ops& inputs_;
  hlo::Ops results_;
  std::deque<Started> unfinished_;
};

}  // namespace

Ref Graph::append(TemplatePtr pattern, std::span<const Ref> node_operands,
                  std::span<const Scalar> node_scalars, const Site* site) {
  nodes.push_back({std::move(pattern), static_cast<uint32_t>(operands.size()),
                   static_cast<uint32_t>(scalars.size()),
                   static_cast<uint32_t>(node_scalars.size()), result_count, site});
  operands.insert(operands.end(), node_operands.begin(), node_operands.end());
  scalars.insert(scalars.end(), node_scalars.begin(), node_scalars.end());
  return std::exchange(result_count, nodes.back().end_result());
}

size_t Graph::maker_of(Ref ref) const {
  return std::ranges::upper_bound(nodes, ref, {}, &Node::first_result) - nodes.begin() - 1;
}

const Type& Graph::result(Ref ref) const {
  const Node& node = nodes[maker_of(ref)];
  return node.pattern->results[ref - node.first_result].stored;
}

void Graph::mark_live(std::span<const Ref> outputs, std::vector<bool>& live) const {
  std::vector<bool> needed(result_count);
  for (Ref ref : outputs) {
    if (!is_input(ref)) needed[ref] = true;
  }
  for (size_t i = nodes.size(); i-- > 0;) {
    const Node& node = nodes[i];
    for (Ref ref = node.first_result; ref < node.end_result(); ++ref)
      live[i] = live[i] || needed[ref];
    if (!live[i]) continue;
    for (Ref ref : operands_of(node)) {
      if (!is_input(ref)) needed[ref] = true;
    }
  }
}

hlo::Ops Graph::emit(Emission& emission, const hlo::Ops& inputs,
                     const std::function<hlo::Op(size_t)>& scalar_at,
                     const std::vector<Ref>& outputs) const {
  Values values(emission, inputs, result_count);
  for (const Node& node : nodes) {
    if (emission.source_lines) {
      const Site site = node.site != nullptr ? *node.site : Site();
      emission.builder.locate(node.pattern->name, site.file, site.line);
    }
    size_t position = node.first_scalar;
    hlo::Ops arrays;
    for (Ref ref : operands_of(node)) {
      const Geometry& view = node.pattern->operands[arrays.size()];
      const hlo::Op offset = scalar_at(position++);
      arrays.push_back(read_view(values.get(ref), view, offset));
    }
    hlo::Ops numbers;
    while (position < node.first_scalar + node.scalar_count) {
      numbers.push_back(scalar_at(position++));
    }
    values.add(node, node.pattern->emit(emission, arrays, numbers));
  }
  values.finish_all();
  hlo::Ops results;
  for (Ref ref : outputs) results.push_back(values.get(ref));
  return results;
}

hlo::Op constant_of(hlo::Builder& builder, const Scalar& scalar) {
  return scalar.dtype == DType::kF64 ? builder.real(std::bit_cast<double>(scalar.bits), DType::kF64)
                                     : builder.integer(scalar.bits, scalar.dtype);
}

}  // namespace torch_pjrt::graph
