#include "hlo/builder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "base/text.h"

namespace torch_pjrt::hlo {
namespace {

std::string text_of(const Type& type) {
  static constexpr std::array kElements = {"i1",   "i8",   "i16",  "i32",          "i64",
                                           "ui8",  "ui16", "ui32", "ui64",         "f16",
                                           "bf16", "f32",  "f64",  "complex<f32>", "complex<f64>"};
  std::string out = "tensor<";
  for (int64_t dim : type.dims) out += std::to_string(dim) + 'x';
  return out + kElements.at(static_cast<size_t>(type.dtype)) + '>';
}

std::string names_of(const Ops& ops) {
  return join(ops, ", ", [](Op op) { return op.name(); });
}

std::string spelled_types(const Ops& ops) {
  return join(ops, ", ", [](Op op) { return text_of(op.type()); });
}

std::string declaration_of(Op op) { return op.name() + ": " + text_of(op.type()); }

template <typename Bits, typename Float>
std::string float_literal(Float value) {
  if (!std::isfinite(value)) return str_cat("0x", std::hex, std::bit_cast<Bits>(value));
  std::array<char, 32> digits{};
  const auto written = std::to_chars(digits.begin(), digits.end(), value,
                                     std::chars_format::scientific, sizeof(Float) == 4 ? 8 : 16);
  return {digits.data(), written.ptr};
}

// Wraps `value` around to the width of `dtype`, as a C++ conversion does.
std::string integer_literal(int64_t value, DType dtype) {
  if (dtype == DType::kBool) return value != 0 ? "true" : "false";
  const int64_t unused_bits = 64 - 8 * size_of(dtype);
  const uint64_t high = static_cast<uint64_t>(value) << unused_bits;
  return is_signed_integer(dtype) ? std::to_string(static_cast<int64_t>(high) >> unused_bits)
                                  : std::to_string(high >> unused_bits);
}

}  // namespace

std::string string_literal(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string out = "\"";
  for (const unsigned char letter : text) {
    if (letter >= ' ' && letter != '"' && letter != '\\') {
      out += static_cast<char>(letter);
    } else {
      out += {'\\', kDigits[letter >> 4], kDigits[letter & 15]};
    }
  }
  return out + '"';
}

Builder& Op::builder() const {
  if (builder_ == nullptr) throw std::logic_error("an absent value was used in a program");
  return *builder_;
}

const Type& Op::type() const { return builder().definitions_[id_].type; }

std::optional<int64_t> Op::known_integer() const { return builder().definitions_[id_].integer; }

bool Op::is_constant() const { return builder().definitions_[id_].is_constant; }

Origin& Op::origin() const { return builder().definitions_[id_].origin; }

std::optional<Sharding>& Op::noted_sharding() const { return builder().definitions_[id_].sharding; }

bool& Op::is_linear() const { return builder().definitions_[id_].is_linear; }

DType Builder::narrowed(DType dtype) const {
  if (!target.narrows_doubles || real_of(dtype) != DType::kF64) return dtype;
  return is_complex(dtype) ? DType::kC64 : DType::kF32;
}

Op Builder::define(const Type& type) {
  definitions_.push_back({.type = {narrowed(type.dtype), type.dims}});
  return {this, definitions_.size() - 1};
}

Op Builder::parameter(const Type& type, std::optional<size_t> donated_to,
                      const Sharding* sharding) {
  const Op op = define(type);
  op.is_linear() = true;
  parameters_.push_back(declaration_of(op));
  std::vector<std::string> attributes;
  if (donated_to) attributes.push_back(str_cat("tf.aliasing_output = ", *donated_to, " : i32"));
  if (sharding != nullptr) {
    attributes.push_back(sharding_attribute(*sharding));
    op.noted_sharding() = *sharding;
  }
  if (!attributes.empty())
    parameters_.back() += " {" + join(attributes, ", ", std::identity()) + '}';
  return op;
}

Op Builder::constant(const std::string& literal, const Type& type) {
  return emit("stablehlo.constant", {}, type, "value = dense<" + literal + "> : " + text_of(type));
}

Op Builder::integer(int64_t value, DType dtype) {
  const Op op = is_inexact(dtype) ? real(static_cast<double>(value), dtype)
                                  : constant(integer_literal(value, dtype), {dtype, {}});
  definitions_.back().integer = value;
  return op;
}

Op Builder::real(double value, DType dtype) {
  if (!is_inexact(dtype)) return integer(static_cast<int64_t>(value), dtype);
  dtype = narrowed(dtype);
  if (is_half(dtype)) return emit("stablehlo.convert", {real(value, DType::kF32)}, {dtype, {}});
  const std::string literal = real_of(dtype) == DType::kF32
                                  ? float_literal<uint32_t>(static_cast<float>(value))
                                  : float_literal<uint64_t>(value);
  return constant(is_complex(dtype) ? '(' + literal + ", 0.0)" : literal, {dtype, {}});
}

Op Builder::integers(const Dims& values) {
  return constant(values.empty() ? "" : '[' + join(values) + ']',
                  {DType::kI64, {std::ssize(values)}});
}

Op Builder::reals(const std::vector<double>& values, DType dtype) {
  const Dims dims = {std::ssize(values)};
  const DType widest = narrowed(DType::kF64);
  const std::string list = join(values, ", ", [&](double value) {
    return widest == DType::kF64 ? float_literal<uint64_t>(value)
                                 : float_literal<uint32_t>(static_cast<float>(value));
  });
  return emit("stablehlo.convert", {constant('[' + list + ']', {widest, dims})}, {dtype, dims});
}

Ops Builder::emit_many(std::string_view name, const Ops& operands, const std::vector<Type>& results,
                       std::string_view attributes, std::string_view regions) {
  Ops defined;
  const bool is_constant = name != "stablehlo.optimization_barrier" &&
                           std::ranges::all_of(operands, &Op::is_constant) &&
                           attributes.find("mhlo.sharding") == std::string_view::npos;
  // XLA merges equal constants, and one that became manual would make its other users so.
  const bool is_manual = is_in_manual_region && !is_in_closed_region_ &&
                         (!is_constant || name == "stablehlo.while" || name == "stablehlo.return");
  if (is_manual && std::ranges::any_of(operands, &Op::is_constant)) {
    Ops shards = operands;
    is_in_manual_region = false;
    for (Op& each : shards) {
      if (!each.is_constant()) continue;
      for (const auto& [call, sharding] : {std::pair("Sharding", Sharding()),
                                           std::pair("SPMDFullToShardShape", Sharding::manual())}) {
        each = emit("stablehlo.custom_call", {each}, each.type(),
                    str_cat("call_target_name = ", string_literal(call), ", ",
                            sharding_attribute(sharding)));
      }
    }
    is_in_manual_region = true;
    return emit_many(name, shards, results, attributes, regions);
  }
  for (const Type& type : results) {
    defined.push_back(define(type));
    definitions_.back().is_constant = is_constant;
  }
  body_ += "    ";
  if (!defined.empty()) body_ += names_of(defined) + " = ";
  body_.append("\"").append(name).append("\"(").append(names_of(operands)).append(")");
  if (!regions.empty()) body_.append(" (").append(regions).append(")");
  if (!attributes.empty()) body_.append(" {").append(attributes).append("}");
  body_ +=
      " : (" + spelled_types(operands) + ") -> (" + spelled_types(defined) + ')' + location_ + '\n';
  return defined;
}

Op Builder::emit(std::string_view name, const Ops& operands, const Type& result,
                 std::string_view attributes, std::string_view regions) {
  return emit_many(name, operands, {result}, attributes, regions)[0];
}

std::string Builder::region(const std::vector<Type>& parameters,
                            const std::function<Ops(const Ops&)>& body, bool is_loop) {
  Ops arguments;
  for (const Type& type : parameters) arguments.push_back(define(type));
  std::string outer = std::exchange(body_, "");
  const bool was_closed = std::exchange(is_in_closed_region_, is_in_closed_region_ || !is_loop);
  const bool was_in_users_loop = std::exchange(is_in_users_loop, false);
  ++region_depth_;
  emit_many("stablehlo.return", body(arguments), {});
  --region_depth_;
  is_in_users_loop = was_in_users_loop;
  is_in_closed_region_ = was_closed;
  const std::string inner = std::exchange(body_, std::move(outer));
  return "{\n    ^body(" + join(arguments, ", ", declaration_of) + "):\n" + inner + "    }";
}

Op Builder::unknown_zero(DType dtype) {
  // The partitioner cannot give one value to ops inside a manual region and outside.
  if (!target.is_xla_cpu || is_in_closed_region_ || is_in_manual_region) return {};
  Op& zero = unknown_zeros_[dtype];
  if (!zero) {
    body_.swap(prologue_);
    zero = emit("stablehlo.optimization_barrier", {real(-0.0, dtype)}, {dtype, {}});
    body_.swap(prologue_);
  }
  return zero;
}

void Builder::locate(std::string_view op, std::string_view file, int line) {
  const std::string place =
      file.empty() ? "" : str_cat('(', string_literal(file), ':', line, ":0)");
  location_ = str_cat(" loc(", string_literal(op), place, ')');
}

std::string Builder::finish(const Ops& results, const std::vector<Sharding>& shardings) const {
  const std::string declared = join(range(0, std::ssize(results)), ", ", [&](int64_t i) {
    return text_of(results[i].type()) +
           (shardings.empty() ? "" : " {" + sharding_attribute(shardings[i]) + '}');
  });
  return str_cat("module @torch_pjrt {\n  func.func @main(",
                 join(parameters_, ", ", std::identity()), ") -> (", declared, ") {\n", prologue_,
                 body_, "    \"func.return\"(", names_of(results), ") : (", spelled_types(results),
                 ") -> ()\n  }\n", join(functions_, "", std::identity()), "}\n");
}

std::string sharding_attribute(const Sharding& sharding) {
  return "mhlo.sharding = " + string_literal(sharding.text());
}

std::string array_attribute(const Dims& values) {
  return values.empty() ? "array<i64>" : "array<i64: " + join(values) + '>';
}

}  // namespace torch_pjrt::hlo
