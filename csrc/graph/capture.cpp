#include "graph/capture.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <utility>

#include "base/text.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::graph {
namespace {

// The family of the scalars whose bits are the number of a random draw.
constexpr uint32_t kRandomDraw = std::numeric_limits<uint32_t>::max();

thread_local Capture* capturing = nullptr;
std::atomic<int64_t> generation = 0;

// A captured graph, as the body of a template.
struct Body {
  // An input is one of the template's operands, or one of its scalars.
  struct Source {
    size_t position;
    std::optional<DType> scalar_dtype;
  };

  hlo::Ops emit(Emission& emission, const hlo::Ops& operands, const hlo::Ops& scalars) const {
    hlo::Ops inputs;
    for (const auto& [position, dtype] : sources) {
      inputs.push_back(dtype ? convert(scalars[position], *dtype) : operands[position]);
    }
    const auto scalar_at = [&](size_t position) {
      const Scalar& scalar = graph.scalars[position];
      return scalar.family == kRandomDraw ? scalars[first_key + scalar.bits]
                                          : constant_of(emission.builder, scalar);
    };
    return graph.emit(emission, inputs, scalar_at, outputs);
  }

  void abandon(const std::string& reason) const {
    for (const Node& node : graph.nodes) {
      if (node.pattern->abandon) node.pattern->abandon(reason);
    }
  }

  Graph graph;
  std::vector<Source> sources;
  std::vector<Ref> outputs;
  size_t first_key = 0;
};

// Gives each result a node of its own, which also reads it as the type that is wanted.
TemplatePtr identity_template(const std::vector<Geometry>& arrays) {
  return std::make_shared<const Template>(Template{
      .name = "results",
      .operands = arrays,
      .results = arrays,
      .emit = [](Emission&, const hlo::Ops& operands, const hlo::Ops&) { return operands; }});
}

}  // namespace

Capture::Capture() : outer_(std::exchange(capturing, this)) {}

Capture::~Capture() {
  tape_.cut([](const Cut&) {});  // So that no storage that outlives the tape has pieces on it.
  capturing = outer_;
}

Capture* Capture::current() { return capturing; }

void Capture::refuse(const char* what) {
  if (capturing != nullptr) throw NotCapturable(cat("a compiled graph cannot ", what));
}

ValuePtr Capture::add_placeholder(Storage& storage, const Type& type) {
  auto value = std::make_shared<Value>(std::make_shared<const Type>(type));
  tape_.write({&storage, 0}, Geometry::contiguous(type), value);
  return first_values_[&storage] = value;
}

void Capture::add_operand(Storage& storage, const Type& type) {
  operands_.push_back(add_placeholder(storage, type));
}

void Capture::add_scalar(Storage& storage, DType dtype) {
  scalars_.push_back(add_placeholder(storage, {dtype, {}}));
}

Scalar Capture::draw_random_key() { return {.bits = random_keys_++, .family = kRandomDraw}; }

bool Capture::is_changed(Storage& storage) {
  return tape_.contents_of(storage).value.get() != first_values_.at(&storage);
}

Capture::Captured Capture::finish(const std::string& name, const std::vector<Result>& results) {
  Template pattern{.name = name};
  std::vector<Place> from;
  std::vector<Place> to;
  std::deque<Storage> kept;
  for (const auto& [storage, type] : results) {
    pattern.results.push_back(Geometry::contiguous(type));
    from.push_back({storage, 0});
    to.push_back({&kept.emplace_back(type.bytes(), tape_), 0});
  }
  tape_.record(identity_template(pattern.results), from, {}, to);
  Cut cut;
  tape_.cut([&](Cut taken) { cut = std::move(taken); });
  cut.outputs.clear();
  for (Storage& storage : kept) {
    const ValuePtr value = tape_.contents_of(storage).value.get();
    cut.outputs.push_back({value, value->ref, kNoRef});
  }
  for (Cut::Input& input : cut.inputs) input.donatable = false;
  cut.prepare();

  const auto body = std::make_shared<Body>(Body{.first_key = scalars_.size()});
  std::map<ValuePtr, Body::Source> known;
  for (const ValuePtr& operand : operands_) {
    known[operand] = {pattern.operands.size()};
    pattern.operands.push_back(Geometry::contiguous(*operand->type));
  }
  for (size_t i = 0; i < scalars_.size(); ++i) known[scalars_[i]] = {i, scalars_[i]->type->dtype};
  Captured captured{.random_keys = random_keys_};
  for (const Cut::Input& input : cut.inputs) {
    const auto [source, is_constant] =
        known.try_emplace(input.value, Body::Source{pattern.operands.size()});
    body->sources.push_back(source->second);
    if (!is_constant) continue;
    pattern.operands.push_back(Geometry::contiguous(*input.value->type));
    captured.constants.push_back(input.value);
  }
  for (const Cut::Output& output : cut.outputs) body->outputs.push_back(output.ref);
  body->graph = std::move(cut.graph);

  pattern.emit = std::bind_front(&Body::emit, body);
  pattern.length = std::ssize(body->graph.nodes);
  if (std::ranges::any_of(body->graph.nodes,
                          [](const Node& node) { return node.pattern->abandon != nullptr; })) {
    pattern.abandon = std::bind_front(&Body::abandon, body);
  }
  captured.pattern = std::make_shared<const Template>(std::move(pattern));
  return captured;
}

int64_t capture_generation() { return generation; }

void invalidate_captures() { ++generation; }

}  // namespace torch_pjrt::graph
