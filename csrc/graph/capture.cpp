#include "graph/capture.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "base/text.h"
#include "graph/body.h"
#include "graph/storage_templates.h"

namespace torch_pjrt::graph {
namespace {

thread_local Capture* capturing = nullptr;
std::atomic<int64_t> generation = 0;

}  // namespace

Capture::Capture() : outer_(std::exchange(capturing, this)) {}

Capture::~Capture() {
  tape_->retire(finished_ ? std::move(*finished_) : tape_->take());
  capturing = outer_;
}

Capture* Capture::current() { return capturing; }

void Capture::refuse(const char* what) {
  if (capturing != nullptr) throw NotCapturable(cat("a compiled graph cannot ", what));
}

ValuePtr Capture::add_placeholder(Storage& storage, const Type& type) {
  auto value = std::make_shared<Value>(std::make_shared<const Type>(type));
  tape_->write({&storage, 0}, Geometry::contiguous(type), value);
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
  return tape_->contents_of(storage).value.get() != first_values_.at(&storage);
}

Capture::Captured Capture::finish(const std::string& name, const std::vector<Result>& results) {
  Template pattern{.name = name};
  std::deque<Storage> kept;
  for (const auto& [storage, type] : results) {
    // Each result gets a node of its own, which also reads it as the type that is wanted.
    const Geometry& array = pattern.results.emplace_back(Geometry::contiguous(type));
    const Place from{storage, 0};
    const Place to{&kept.emplace_back(type.bytes(), *tape_), 0};
    tape_->record(copy_template(array, array), {&from, 1}, {}, {&to, 1});
  }
  finished_ = tape_->take();
  Cut cut = finished_->whole;
  cut.outputs.clear();
  for (Storage& storage : kept) {
    const ValuePtr value = tape_->contents_of(storage).value.get();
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
  pattern.body = body;
  pattern.length = std::max<int64_t>(std::ssize(body->graph.nodes) - std::ssize(results), 1);
  for (const Node& node : body->graph.nodes) {
    pattern.inner_bytes += node.pattern->inner_bytes;
    for (const Geometry& result : node.pattern->results) pattern.inner_bytes += result.extent;
  }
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
