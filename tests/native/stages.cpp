// Divides computations into stages, with no buffer and no plugin.
#include "compile/stages.h"

#include <map>
#include <random>
#include <set>

#include "compile/program_text.h"
#include "expect.h"
#include "hlo/elementwise.h"

namespace torch_pjrt {

void pjrt::Release::operator()(PJRT_Buffer* /*buffer*/) const noexcept {}

namespace {

using ir::Computation;
using ir::Ref;

Type array_type() { return {DType::kF32, {64, 128}}; }

ir::PrimitivePtr binary_primitive(const std::string& name) {
  const auto array = ir::Geometry::contiguous(array_type());
  return ir::intern({.name = name,
                     .operands = {array, array},
                     .results = {array},
                     .lower = [name](ir::LoweringContext&, const hlo::Ops& x, const hlo::Ops&) {
                       return hlo::Ops{hlo::binary("stablehlo." + name, x[0], x[1])};
                     }});
}

Ref add_node(Computation& computation, const std::string& name, Ref a, Ref b) {
  return computation.graph.append(binary_primitive(name), std::array{a, b},
                                  std::array<ir::Scalar, 2>{}, nullptr);
}

// Stands in for running it: each value is a hash of all that went into it.
std::vector<uint64_t> hashes_of(const Computation& computation,
                                const std::vector<uint64_t>& inputs) {
  std::vector<uint64_t> made;
  for (const ir::Node& node : computation.graph.nodes) {
    uint64_t hash = node.primitive->fingerprint;
    for (Ref ref : computation.graph.operands_of(node))
      hash = scramble(hash + (ir::is_input(ref) ? inputs.at(~ref) : made.at(ref)));
    made.push_back(hash);
  }
  std::vector<uint64_t> outputs;
  for (Ref ref : computation.output_refs()) outputs.push_back(made.at(ref));
  return outputs;
}

// A slot is gone once it is donated or finished, so a later read of it throws.
void expect_the_same_outputs(const Computation& whole, const compile::Stages& divided) {
  std::vector<uint64_t> inputs;
  std::map<size_t, uint64_t> slots;
  for (size_t i = 0; i < whole.inputs.size(); ++i) inputs.push_back(slots[i] = i);
  for (const compile::Stage& stage : divided.stages) {
    std::vector<uint64_t> arguments;
    for (size_t slot : stage.reads) arguments.push_back(slots.at(slot));
    const std::vector<uint64_t> results = hashes_of(stage.computation, arguments);
    for (size_t slot : stage.donated) {
      expect(slots.erase(slot) == 1);
      expect(slot >= inputs.size() || whole.inputs[slot].donated_to);
    }
    for (size_t slot : stage.finished) slots.erase(slot);
    for (size_t i = 0; i < results.size(); ++i) slots[stage.writes[i]] = results[i];
  }
  const std::vector<uint64_t> expected = hashes_of(whole, inputs);
  for (size_t i = 0; i < expected.size(); ++i) expect(slots.at(inputs.size() + i) == expected[i]);
}

void test_random_graphs() {
  const std::array<std::string, 3> names = {"add", "subtract", "maximum"};
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Computation whole{.inputs = std::vector<Computation::Input>(4, {array_type()})};
    const auto any_value = [&] {
      return static_cast<Ref>(random() % (whole.graph.result_count + 4)) - 4;
    };
    for (int i = 0; i < 60; ++i) add_node(whole, names.at(random() % 3), any_value(), any_value());
    for (Ref ref : {20, 41, 58, 59}) whole.outputs.push_back({ref, array_type()});
    for (size_t i = 0; i < 3; ++i) whole.inputs[i].donated_to = (seed + i) % 4;
    const compile::Stages divided = compile::divide_into_stages(whole, {.longest_stage = 2});
    expect(divided.stages.size() > 1);
    expect_the_same_outputs(whole, divided);
  }
}

void test_layers_share_a_stage_and_hand_a_buffer_on() {
  constexpr int kLayers = 30;
  Computation whole{.inputs = std::vector<Computation::Input>(1 + kLayers, {array_type()})};
  Ref x = ~0;
  for (Ref layer = 1; layer <= kLayers; ++layer) {
    for (const char* name : {"add", "maximum", "subtract", "minimum", "divide"})
      x = add_node(whole, name, x, ~layer);
  }
  whole.outputs = {{x, array_type()}};
  whole.inputs[0].donated_to = 0;
  const compile::Stages divided = compile::divide_into_stages(whole, {.longest_stage = 8});
  expect_the_same_outputs(whole, divided);
  std::set<std::string> texts;
  for (const compile::Stage& stage : divided.stages) {
    texts.insert(compile::write_program(stage.computation, {}).stablehlo);
    expect(stage.donated.size() == 1);
  }
  expect(divided.stages.size() == kLayers && texts.size() == 1);
}

void test_equal_content_is_one_primitive() {
  const ir::PrimitivePtr kept = binary_primitive("add");
  expect(binary_primitive("add") == kept && binary_primitive("subtract")->id != kept->id);
}

}  // namespace
}  // namespace torch_pjrt

int main() {  // NOLINT(bugprone-exception-escape): that fails the test.
  torch_pjrt::test_random_graphs();
  torch_pjrt::test_layers_share_a_stage_and_hand_a_buffer_on();
  torch_pjrt::test_equal_content_is_one_primitive();
  std::cout << "passed\n";
}
