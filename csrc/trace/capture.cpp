#include "trace/capture.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "base/text.h"
#include "ir/computation.h"
#include "ir/storage_primitives.h"

namespace torch_pjrt::trace {
namespace {

thread_local Capture* capturing = nullptr;
std::atomic<int64_t> generation = 0;

}  // namespace

Capture::Capture() : outer_(std::exchange(capturing, this)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only a malformed primitive of ours would throw.
Capture::~Capture() {
  tape_->stand_in_for = nullptr;
  tape_->retire(finished_ ? std::move(*finished_) : tape_->take());
  capturing = outer_;
}

Capture* Capture::current() { return capturing; }

void Capture::refuse(const char* what) {
  if (capturing != nullptr) throw NotCapturable(str_cat("a compiled graph cannot ", what));
}

void Capture::add_operand(Storage& storage, const Type& type) {
  operands_.push_back(std::make_shared<Value>(std::make_shared<const Type>(type)));
  tape_->write({&storage, 0}, ir::Geometry::contiguous(type), operands_.back());
  first_values_[&storage] = operands_.back();
}

void Capture::allow_closure(Tape& outside, std::vector<Held>& closure) {
  tape_->stand_in_for = [&, this](Storage& storage) -> Storage& {
    if (const auto known = stand_ins_.find(&storage); known != stand_ins_.end())
      return known->second;
    const Tape::Contents contents = outside.contents_of(storage);
    Storage& stand_in = stand_ins_.try_emplace(&storage, storage.bytes(), *tape_).first->second;
    if (contents.value) {
      add_operand(stand_in, *contents.type);
      closure.push_back(contents.value);
    }
    return stand_in;
  };
}

void Capture::add_scalar(Storage& storage, DType dtype) {
  const ir::Scalar number = add_parameter(is_inexact(dtype) ? DType::kF64 : DType::kI64);
  const Place place{&storage, 0};
  tape_->record(ir::scalar_primitive(dtype), {}, {&number, 1}, {&place, 1});
  first_values_[&storage] = tape_->contents_of(storage).value.get();
}

ir::Scalar Capture::draw_random_key() {
  ++random_keys_;
  return add_parameter(DType::kI64);
}

ir::Scalar Capture::add_parameter(DType dtype) {
  parameters_.push_back(dtype);
  return {.dtype = dtype, .parameter = parameters_.size() - 1};
}

bool Capture::is_changed(Storage& storage) {
  return tape_->contents_of(storage).value.get() != first_values_.at(&storage);
}

Cut Capture::take_cut(const std::vector<Result>& results) {
  std::deque<Storage> kept;
  for (const auto& [storage, type] : results) {
    // Each result gets a node of its own, which also reads it as the type that is wanted.
    const auto array = ir::Geometry::contiguous(type);
    const Place from{storage, 0};
    const Place to{&kept.emplace_back(type.bytes(), *tape_), 0};
    tape_->record(ir::copy_primitive(array, array), {&from, 1}, {}, {&to, 1});
  }
  finished_ = tape_->take();
  Cut cut = finished_->whole;
  cut.outputs.clear();
  for (Storage& storage : kept) {
    const ValuePtr value = tape_->contents_of(storage).value.get();
    cut.outputs.push_back({value, value->ref, ir::kNoRef});
  }
  for (Cut::Input& input : cut.inputs) input.donatable = false;
  cut.prepare();
  return cut;
}

Capture::Captured Capture::finish(const std::vector<Result>& results) {
  const Cut cut = take_cut(results);
  Captured captured{.random_keys = random_keys_};
  ir::Computation body = cut.computation();
  body.parameters = parameters_;
  // The cut has its inputs in the order they were read, and the body in that of the call.
  body.inputs.clear();
  std::map<ValuePtr, ir::Ref> refs;
  const auto add_input = [&](const ValuePtr& value) {
    const bool is_new = refs.try_emplace(value, ~static_cast<ir::Ref>(refs.size())).second;
    if (is_new) body.inputs.push_back({*value->type});
    return is_new;
  };
  std::ranges::for_each(operands_, add_input);
  for (const Cut::Input& input : cut.inputs) {
    if (add_input(input.value)) captured.constants.push_back(input.value);
  }
  for (ir::Ref& ref : body.graph.operands) {
    if (ir::is_input(ref)) ref = refs.at(cut.inputs[~ref].value);
  }
  captured.body = std::make_shared<const ir::Computation>(std::move(body));
  return captured;
}

ir::PrimitivePtr Capture::Captured::primitive(std::string name, std::vector<ir::Geometry> operands,
                                              std::vector<ir::Geometry> results) const {
  for (const ir::Computation::Input& input : std::span(body->inputs).subspan(operands.size()))
    operands.push_back(ir::Geometry::contiguous(input.type));
  for (const ir::Computation::Output& output : std::span(body->outputs).subspan(results.size()))
    results.push_back(ir::Geometry::contiguous(output.type));
  return ir::call_primitive(std::move(name), body, std::move(operands), std::move(results));
}

std::vector<ir::Scalar> Capture::Captured::make_groups_parameters() {
  ir::Computation general = *body;
  std::vector<ir::Scalar> groups;
  for (ir::Scalar& scalar : general.graph.scalars) {
    if (scalar.family != ir::Scalar::kGroupFamily) continue;
    const auto index = std::ranges::find(groups, scalar.bits, &ir::Scalar::bits) - groups.begin();
    if (index == std::ssize(groups)) groups.push_back(scalar);
    scalar = {.parameter = body->parameters.size() + index};
  }
  general.parameters.resize(body->parameters.size() + groups.size(), DType::kI64);
  body = std::make_shared<const ir::Computation>(std::move(general));
  return groups;
}

int64_t capture_generation() { return generation; }

void invalidate_captures() { ++generation; }

}  // namespace torch_pjrt::trace
