#include "debug/difference.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include "base/text.h"
#include "debug/wording.h"

namespace torch_pjrt::debug {
namespace {

using ir::Geometry;
using ir::Node;
using ir::Ref;
using Found = std::optional<Difference>;

template <typename... Parts>
Found about(const Node& node, const Parts&... parts) {
  return Difference{str_cat(parts...), node.site};
}

std::string list_of(const Dims& dims) { return str_cat('[', join(dims), ']'); }

Found in_arrays(const Node& node, const char* role, const std::vector<Geometry>& before,
                const std::vector<Geometry>& now) {
  if (before.size() != now.size()) {
    return about(node, op_and_site(node), " went from ", counted(before.size(), role), " to ",
                 now.size());
  }
  for (size_t i = 0; i < now.size(); ++i) {
    const auto change = [&](const char* what, const auto& from, const auto& to) {
      return about(node, "the ", what, " of ", role, ' ', i, " of ", op_and_site(node),
                   " went from ", from, " to ", to);
    };
    const Geometry& a = before[i];
    const Geometry& b = now[i];
    if (a.sizes != b.sizes) return change("shape", list_of(a.sizes), list_of(b.sizes));
    if (a.dtype != b.dtype) return change("dtype", name_of(a.dtype), name_of(b.dtype));
    if (a.strides != b.strides) return change("strides", list_of(a.strides), list_of(b.strides));
  }
  return std::nullopt;
}

Found in_ops(const ir::Computation& before, const ir::Computation& now) {
  const std::vector<Node>& olds = before.graph.nodes;
  const std::vector<Node>& news = now.graph.nodes;
  for (size_t i = 0; i < std::min(olds.size(), news.size()); ++i) {
    const Node& node = news[i];
    const ir::Primitive& old = *olds[i].primitive;
    if (old.id == node.primitive->id) continue;
    if (old.name != node.primitive->name) {
      return about(node, "op ", i + 1, " is ", op_and_site(node), ", where it was ",
                   op_and_site(olds[i]));
    }
    if (Found found = in_arrays(node, "operand", old.operands, node.primitive->operands))
      return found;
    if (Found found = in_arrays(node, "result", old.results, node.primitive->results)) return found;
    return about(node, op_and_site(node),
                 " has another fixed argument, such as a dimension or an exponent");
  }
  if (news.size() > olds.size()) {
    const Node& extra = news[olds.size()];
    return about(extra, "it goes on for ", counted(news.size() - olds.size(), "more op"), ", from ",
                 op_and_site(extra));
  }
  if (news.size() == olds.size()) return std::nullopt;
  return about(news.back(), "it ends ", counted(olds.size() - news.size(), "op"), " sooner, after ",
               op_and_site(news.back()));
}

// From here on, the two have the same nodes.

std::string source_of(const ir::Computation& computation, Ref ref) {
  if (ir::is_input(ref)) return str_cat("input ", ~ref);
  const Node& node = producer_of(computation.graph, ref);
  return str_cat("op ", &node - computation.graph.nodes.data() + 1, ", ", node.primitive->name);
}

Found in_wiring(const ir::Computation& before, const ir::Computation& now) {
  for (const Node& node : now.graph.nodes) {
    const auto olds = before.graph.operands_of(node);
    const auto news = now.graph.operands_of(node);
    for (size_t i = 0; i < news.size(); ++i) {
      if (olds[i] != news[i]) {
        return about(node, "operand ", i, " of ", op_and_site(node), " comes from ",
                     source_of(now, news[i]), ", where it came from ", source_of(before, olds[i]));
      }
      if (!ir::is_input(news[i])) continue;
      const Type& old = before.inputs[~olds[i]].type;
      if (const Type& type = now.inputs[~news[i]].type; type != old) {
        return about(node, "the storage behind operand ", i, " of ", op_and_site(node),
                     " went from ", name_of(old), " to ", name_of(type));
      }
    }
  }
  return std::nullopt;
}

Found in_outputs(const ir::Computation& before, const ir::Computation& now) {
  const std::vector<Ref> olds = before.output_refs();
  const std::vector<Ref> news = now.output_refs();
  const auto [old, changed] = std::ranges::mismatch(olds, news);
  if (old == olds.end() && changed == news.end()) return std::nullopt;
  // Both are in ascending order.
  const bool is_new = old == olds.end() || (changed != news.end() && *changed < *old);
  const Node& node = producer_of(now.graph, is_new ? *changed : *old);
  return about(node, "the result of ", op_and_site(node),
               is_new ? " is now kept, as a tensor still refers to it" : " is no longer kept");
}

Found in_donations(const ir::Computation& before, const ir::Computation& now) {
  const auto donor_of = [](const ir::Computation& computation, size_t output) {
    const auto found =
        std::ranges::find(computation.inputs, output, &ir::Computation::Input::donated_to);
    return found == computation.inputs.end() ? -1 : found - computation.inputs.begin();
  };
  for (size_t i = 0; i < now.outputs.size(); ++i) {
    const auto old = donor_of(before, i);
    const auto donor = donor_of(now, i);
    if (old == donor) continue;
    const Node& node = producer_of(now.graph, now.outputs[i].ref);
    return about(node, "the result of ", op_and_site(node),
                 old < 0     ? " now reuses an input's buffer"
                 : donor < 0 ? " can no longer reuse an input's buffer"
                             : " reuses another input's buffer");
  }
  return std::nullopt;
}

Found in_numbers(const ir::Computation& before, const ir::Computation& now) {
  const std::vector<ir::Scalar>& scalars = now.graph.scalars;
  std::map<uint32_t, int64_t> arguments;  // What the earlier program's parameters would now get.
  for (const Node& node : now.graph.nodes) {
    for (size_t i = 0; i < node.scalar_count; ++i) {
      const size_t position = node.first_scalar + i;
      const ir::Scalar& old = before.graph.scalars[position];
      const int64_t bits = scalars[position].bits;
      if (bits ==
          (old.parameter ? arguments.try_emplace(*old.parameter, bits).first->second : old.bits))
        continue;
      const std::string what = i < node.primitive->operands.size()
                                   ? str_cat("the offset of operand ", i, " of ")
                                   : "a number given to ";
      return about(node, what, op_and_site(node), " went from ", text_of(old), " to ",
                   text_of(scalars[position]), ", and is free to change from now on");
    }
  }
  return std::nullopt;
}

template <typename Nodes>
size_t shared_names(const Nodes& a, const Nodes& b) {
  const auto same_name = [](const Node& x, const Node& y) {
    return x.primitive->name == y.primitive->name;
  };
  return std::ranges::mismatch(a, b, same_name).in1 - a.begin();
}

}  // namespace

Difference first_difference(const ir::Computation& before, const ir::Computation& now) {
  constexpr std::array kStages = {in_ops, in_wiring, in_outputs, in_donations, in_numbers};
  Found found;
  size_t stage = 0;
  while (!found && stage < kStages.size()) found = kStages.at(stage++)(before, now);
  Difference difference = found.value_or(Difference{
      "nothing but the shape in which a storage is kept, or the program had left the cache"});

  const std::vector<Node>& olds = before.graph.nodes;
  const std::vector<Node>& news = now.graph.nodes;
  const size_t shorter = std::min(olds.size(), news.size());
  const size_t at_both_ends =
      shared_names(olds, news) + shared_names(std::views::reverse(olds), std::views::reverse(news));
  size_t identical = 0;
  for (size_t i = 0; i < shorter; ++i) identical += olds[i].primitive == news[i].primitive ? 1 : 0;
  difference.likeness = {static_cast<double>(std::min(at_both_ends, shorter)) /
                             static_cast<double>(std::max(olds.size(), news.size())),
                         identical, stage};
  return difference;
}

}  // namespace torch_pjrt::debug
