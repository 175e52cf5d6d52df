#include "ops/call.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace torch_pjrt::ops {

const Argument* Signature::find(Name name) const {
  if (name.text == nullptr) {
    return name.position < std::ssize(arguments) ? &arguments[name.position] : nullptr;
  }
  const auto found = std::ranges::find(arguments, name.text, &Argument::name);
  return found == arguments.end() ? nullptr : &*found;
}

const Argument& Signature::at(Name name) const {
  if (const Argument* argument = find(name)) return *argument;
  throw std::logic_error(str_cat(op, " has no argument ",
                                 name.text != nullptr ? name.text : std::to_string(name.position)));
}

bool Signature::has(Name name) const {
  const Argument* argument = find(name);
  return argument != nullptr && !std::holds_alternative<std::monostate>(argument->value);
}

const Operand& Signature::operand(Name name) const {
  const auto* all = std::get_if<Operands>(&at(name).value);
  if (all == nullptr) return std::get<Operand>(at(name).value);
  const std::optional<Operand>& first = all->at(0);
  if (!first) throw std::logic_error("a list starts with no tensor");
  return *first;
}

const Operands& Signature::list(Name name) const { return std::get<Operands>(at(name).value); }

int64_t Signature::integer(Name name) const { return std::get<int64_t>(at(name).value); }

double Signature::number(Name name) const {
  const auto* real = std::get_if<double>(&at(name).value);
  return real != nullptr ? *real : static_cast<double>(integer(name));
}

std::string Signature::text(Name name) const {
  return has(name) ? std::get<std::string>(at(name).value) : "";
}

Dims Signature::integers(Name name, int64_t count) const {
  if (!has(name)) return {};
  const auto* list = std::get_if<Dims>(&at(name).value);
  if (list != nullptr && list->size() != 1) return *list;
  return Dims(count, list != nullptr ? list->front() : integer(name));
}

int64_t Signature::axis(Name name, int64_t rank) const {
  const int64_t given = integer(name);
  return given < 0 ? given + std::max<int64_t>(rank, 1) : given;
}

Dims Signature::axes(Name name, int64_t rank) const {
  Dims given = integers(name);
  if (given.empty() || rank == 0) return range(0, rank);
  for (int64_t& each : given) each = each < 0 ? each + rank : each;
  std::ranges::sort(given);
  return given;
}

const Type& Signature::result(size_t index) const {
  const std::optional<Type>& type = results.at(index);
  if (!type) throw std::logic_error(str_cat(op, " has no result ", index));
  return *type;
}

Call::Call(Signature signature, ir::LoweringContext& context, const Ops& tensors,
           const Ops& scalars)
    : Signature(std::move(signature)),
      context_(context),
      tensors_(tensors),
      scalars_(scalars),
      read_(tensors.size()) {}

Op Call::tensor(const Operand& operand) {
  if (operand.is_scalar) {
    Op number = scalars_.at(operand.index);
    if (is_complex(operand.type.dtype)) number = complex(number, scalars_.at(operand.index + 1));
    return convert(number, operand.type.dtype);
  }
  if (operand.type.numel() == 0) return hlo::full(builder(), operand.type, 0);
  read_.at(operand.index) = true;
  Op value = tensors_[operand.index];
  if (operand.conjugated) value = conj(value);
  return operand.negated ? -value : value;
}

Op Call::tensor(Name name) {
  const auto& value = at(name).value;
  if (const auto* whole = std::get_if<int64_t>(&value)) return builder().integer(*whole);
  if (const auto* real = std::get_if<double>(&value)) return builder().real(*real, DType::kF64);
  return tensor(operand(name));
}

Op Call::tensor(Name name, DType dtype) { return convert(tensor(name), dtype); }

Op Call::widened(Name name) { return tensor(name, math_type_of(type_of(name).dtype)); }

Op Call::factor(Name name) {
  return builder().target.is_accelerator ? tensor(name) : widened(name);
}

Op Call::random_key() const { return bitcast(scalars_.back(), DType::kU64); }

void Call::mutate(Name name, Op value) {
  if (type_of(name).numel() == 0) return;
  // In one order, whichever way the lowering goes for this plugin.
  const size_t index = operand(name).index;
  const auto is_later = [&](const auto& mutation) { return mutation.first > index; };
  mutations_.emplace(std::ranges::find_if(mutations_, is_later), index, value);
}

// Returns which of them are out of range.
Op Call::report_outside(Op indices, int64_t size) {
  if (is_inexact(indices.dtype()))
    throw std::invalid_argument(
        str_cat("expected integer indices, got ", name_of(indices.dtype())));
  indices = convert(indices, DType::kI64);
  const Op outside = (indices < 0) | (indices >= builder().integer(size));
  context_.raise_later(outside, std::make_exception_ptr(ir::IndexError(str_cat(
                                    op, ": index out of range for a dimension of size ", size,
                                    " (found when the program ran, after the call)"))));
  return outside;
}

Op Call::checked_indices(Op indices, int64_t size) {
  const Op outside = report_outside(indices, size);
  refuse_if(outside);
  return select(outside, 0, convert(indices, DType::kI64));
}

// StableHLO's scatter drops an update that is out of range.
Op Call::checked_targets(Op indices, int64_t size) {
  const Op any = reduce_max(report_outside(indices, size), range(0, indices.rank()));
  return select(any, builder().integer(size), convert(indices, DType::kI64));
}

void Call::raise_later(Op failed, const std::string& message) {
  context_.raise_later(failed, std::make_exception_ptr(std::runtime_error(op + ": " + message)));
  refuse_if(failed);
}

void Call::refuse_if(Op failed) {
  const Op any = reduce_max(failed, range(0, failed.rank()));
  is_refused_ = is_refused_ ? is_refused_ | any : any;
}

}  // namespace torch_pjrt::ops
