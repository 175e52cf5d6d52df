#include "debug/wording.h"

#include <array>
#include <bit>
#include <charconv>

#include "base/text.h"

namespace torch_pjrt::debug {

const ir::Node& producer_of(const ir::Graph& graph, ir::Ref result) {
  return graph.nodes[graph.maker_of(result)];
}

std::string op_and_site(const ir::Node& node) { return node.primitive->name + at_site(node.site); }

std::string text_of(const ir::Scalar& scalar) {
  if (scalar.dtype != DType::kF64) return std::to_string(scalar.bits);
  std::array<char, 32> digits{};
  const auto value = std::bit_cast<double>(scalar.bits);
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

std::string counted(size_t count, std::string_view noun) {
  return str_cat(count, ' ', noun, count == 1 ? "" : "s");
}

}  // namespace torch_pjrt::debug
