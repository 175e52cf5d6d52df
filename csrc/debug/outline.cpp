#include "debug/outline.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <utility>

#include "base/text.h"

namespace torch_pjrt::debug {

Outline::Outline(const graph::Cut& cut, graph::ScalarPlan plan)
    : graph(cut.graph), plan(std::move(plan)) {
  for (const graph::Cut::Input& input : cut.inputs) {
    inputs.push_back({*input.value->type, input.donated_to});
  }
  for (const graph::Cut::Output& output : cut.outputs) outputs.push_back(output.ref);
}

const graph::Node& producer_of(const graph::Graph& graph, graph::Ref result) {
  return *std::ranges::upper_bound(graph.nodes, result, {}, &graph::Node::end_result);
}

std::string op_and_site(const graph::Node& node) { return node.pattern->name + at(node.site); }

std::string text_of(const graph::Scalar& scalar) {
  if (scalar.dtype != DType::kF64) return std::to_string(scalar.bits);
  std::array<char, 32> digits{};
  const auto value = std::bit_cast<double>(scalar.bits);
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

std::string counted(size_t count, std::string_view noun) {
  return cat(count, ' ', noun, count == 1 ? "" : "s");
}

}  // namespace torch_pjrt::debug
