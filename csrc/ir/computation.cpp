#include "ir/computation.h"

#include <algorithm>
#include <bit>
#include <deque>

#include "hlo/arrays.h"
#include "ir/views.h"

namespace torch_pjrt::ir {
namespace {

// The values of a graph as it is written, some of them started but not yet finished.
class LoweredValues {
 public:
  LoweredValues(LoweringContext& context, const hlo::Ops& inputs, Ref result_count)
      : context_(context), inputs_(inputs), results_(result_count) {}

  hlo::Op get(Ref ref) {
    if (is_input(ref)) return inputs_[~ref];
    if (!results_[ref]) {
      finish(std::ranges::find_if(
          unfinished_, [&](const Started& started) { return ref < started.node->end_result(); }));
    }
    return results_[ref];
  }

  void add(const Node& node, hlo::Ops emitted) {
    if (node.primitive->kind == Primitive::Kind::kAsync) {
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
    store(*started->node, started->node->primitive->finish(context_, started->state));
    unfinished_.erase(started);
  }

  void store(const Node& node, const hlo::Ops& results) {
    for (size_t i = 0; i < node.primitive->results.size(); ++i) {
      context_.latest = results_[node.first_result + i] =
          transpose(results.at(i), node.primitive->results[i].stored_order);
    }
  }

  LoweringContext& context_;
  const hlo::Ops& inputs_;
  hlo::Ops results_;
  std::deque<Started> unfinished_;
};

hlo::Op constant_of(hlo::Builder& builder, const Scalar& scalar) {
  return scalar.dtype == DType::kF64 ? builder.real(std::bit_cast<double>(scalar.bits), DType::kF64)
                                     : builder.integer(scalar.bits, scalar.dtype);
}

}  // namespace

std::vector<Ref> Computation::output_refs() const {
  std::vector<Ref> refs;
  for (const Output& output : outputs) refs.push_back(output.ref);
  return refs;
}

CacheKey Computation::key() const {
  CacheKey key = {std::ssize(graph.nodes), std::ssize(inputs), std::ssize(outputs)};
  for (const Node& node : graph.nodes) key.push_back(node.primitive->id);
  append_list(key, graph.operands);
  const auto append = [&](const Type& type, int64_t partner) {
    key.insert(key.end(), {static_cast<int64_t>(type.dtype), partner});
    append_list(key, type.dims);
  };
  for (const Input& input : inputs)
    append(input.type, input.donated_to ? static_cast<int64_t>(*input.donated_to) : -1);
  for (const Output& output : outputs) append(output.type, output.ref);
  return key;
}

CacheKey Computation::content() const {
  CacheKey key = this->key();
  for (const Scalar& scalar : graph.scalars) {
    key.insert(key.end(), {static_cast<int64_t>(scalar.dtype), scalar.bits,
                           scalar.parameter ? int64_t{*scalar.parameter} : -1});
  }
  return key;
}

bool Computation::is_partitioned() const {
  return std::ranges::any_of(inputs,
                             [](const Input& input) { return !input.sharding.is_replicated(); }) ||
         std::ranges::any_of(graph.nodes, [](const Node& node) {
           return node.primitive->marking != Primitive::Marking::kNone;
         });
}

hlo::Target Computation::suited(hlo::Target target) const {
  // A storage may also be float64 that is only read as another type.
  const auto is_double = [](const auto& array) { return real_of(array.type.dtype) == DType::kF64; };
  target.narrows_doubles =
      (target.is_accelerator || target.portable) &&
      std::ranges::none_of(graph.nodes, &Primitive::needs_doubles, &Node::primitive) &&
      std::ranges::none_of(inputs, is_double) && std::ranges::none_of(outputs, is_double);
  return target;
}

hlo::Ops Computation::lower(LoweringContext& context, const hlo::Ops& arrays,
                            const hlo::Ops& numbers) const {
  const auto lower_node = [&](size_t position, const hlo::Ops& operands, const hlo::Ops& scalars) {
    return graph.nodes[position].primitive->lower(context, operands, scalars);
  };
  return lower_by(lower_node, context, arrays, numbers);
}

hlo::Ops Computation::lower_by(const LowerNode& lower_node, LoweringContext& context,
                               const hlo::Ops& arrays, const hlo::Ops& numbers) const {
  LoweredValues values(context, arrays, graph.result_count);
  const auto value_of = [&](const Scalar& scalar) {
    return scalar.parameter ? numbers[*scalar.parameter] : constant_of(context.builder, scalar);
  };
  for (const Node& node : graph.nodes) {
    if (context.source_lines) {
      const Site site = node.site != nullptr ? *node.site : Site();
      context.builder.locate(node.primitive->name, site.file, site.line);
    }
    const std::span<const Scalar> scalars = graph.scalars_of(node);
    hlo::Ops operands;
    for (Ref ref : graph.operands_of(node)) {
      const hlo::Op offset = value_of(scalars[operands.size()]);
      operands.push_back(
          read_view(values.get(ref), node.primitive->operands[operands.size()], offset));
    }
    hlo::Ops own;
    for (const Scalar& scalar : scalars.subspan(operands.size())) own.push_back(value_of(scalar));
    values.add(node, lower_node(&node - graph.nodes.data(), std::move(operands), std::move(own)));
  }
  values.finish_all();
  hlo::Ops results;
  for (const Output& output : outputs) results.push_back(values.get(output.ref));
  return results;
}

void account_for_body(Primitive& primitive, const Computation& body, int64_t runs) {
  constexpr double kMostMultiplications = 1e15;
  auto multiplications = static_cast<double>(primitive.multiplications);
  for (const Node& node : body.graph.nodes) {
    const Primitive& inner = *node.primitive;
    multiplications += static_cast<double>(runs) * static_cast<double>(inner.multiplications);
    primitive.needs_doubles |= inner.needs_doubles;
    if (inner.marking != Primitive::Marking::kNone) primitive.marking = Primitive::Marking::kWithin;
    primitive.inner_bytes += inner.inner_bytes;
    for (const Geometry& result : inner.results) primitive.inner_bytes += result.extent;
  }
  primitive.multiplications = static_cast<int64_t>(std::min(multiplications, kMostMultiplications));
}

PrimitivePtr call_primitive(std::string name, const std::shared_ptr<const Computation>& body,
                            std::vector<Geometry> operands, std::vector<Geometry> results) {
  const std::vector<Node>& nodes = body->graph.nodes;
  Primitive call{.name = std::move(name),
                 .kind = Primitive::Kind::kCall,
                 .operands = std::move(operands),
                 .results = std::move(results),
                 .lower = std::bind_front(&Computation::lower, body),
                 .body = body,
                 // Each output has a copy of its own, which does not count.
                 .length = std::max<int64_t>(std::ssize(nodes) - std::ssize(body->outputs), 1)};
  account_for_body(call, *body, 1);
  if (std::ranges::any_of(nodes, &Primitive::has_effect, &Node::primitive)) {
    call.effect = {[body](const std::string& reason, std::span<const Scalar> given) {
      std::vector<Scalar> scalars;
      for (const Node& node : body->graph.nodes) {
        scalars.clear();
        for (const Scalar& own : body->graph.scalars_of(node))
          scalars.push_back(own.parameter ? given.last(body->parameters.size())[*own.parameter]
                                          : own);
        node.primitive->abandon(reason, scalars);
      }
    }};
  }
  return intern(std::move(call), body->content());
}

}  // namespace torch_pjrt::ir
