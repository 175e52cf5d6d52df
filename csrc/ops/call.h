// What a lowering sees of a call. The CPU's kernel has already accepted these arguments and fixed
// the results' types, so a lowering only says how to compute them.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "hlo/arrays.h"
#include "hlo/elementwise.h"
#include "ir/lowering_context.h"

namespace torch_pjrt::ops {

using hlo::Op;
using hlo::Ops;

// A tensor on the device, or a dynamic number: one of the node's scalars.
struct Operand {
  Type type;
  bool is_scalar = false;
  // Its position among the call's tensors or scalars. A complex scalar takes two.
  size_t index = 0;
  bool conjugated = false;
  bool negated = false;
  bool contiguous = true;
  // Whether its last two axes lie in memory the other way round.
  bool column_major = false;
  // The axes along which it is expanded.
  Dims repeated_axes;
};
using Operands = std::vector<std::optional<Operand>>;

struct Argument {
  std::string name;
  std::variant<std::monostate, int64_t, double, Dims, std::string, Operand, Operands> value;
};

// An argument's name in the op's schema, or its position.
struct Name {
  Name(const char* text) : text(text) {}      // NOLINT(google-explicit-constructor)
  Name(int position) : position(position) {}  // NOLINT(google-explicit-constructor)
  const char* text = nullptr;
  int position = 0;
};

struct Signature {
  // False for None, and for an argument that this overload does not have.
  bool has(Name name) const;
  // Of a list, its first.
  const Operand& operand(Name name) const;
  const Type& type_of(Name name) const { return operand(name).type; }
  const Operands& list(Name name) const;
  int64_t integer(Name name) const;
  bool flag(Name name) const { return has(name) && integer(name) != 0; }
  double number(Name name) const;
  std::string text(Name name) const;
  // A single value is repeated `count` times, as PyTorch does for strides and the like.
  Dims integers(Name name, int64_t count = 1) const;
  int64_t axis(Name name, int64_t rank) const;
  // Sorted and non-negative. None and the empty list mean every axis.
  Dims axes(Name name, int64_t rank) const;

  const Type& result(size_t index = 0) const;
  bool wants(size_t index) const { return results.at(index).has_value(); }

  const Argument* find(Name name) const;
  const Argument& at(Name name) const;

  std::string op;
  std::vector<Argument> arguments;
  // How many of them, at the end, are out= tensors.
  int64_t outs = 0;
  // See Traits::spatial_rank.
  int64_t spatial_rank = 0;
  // Absent where the op returns no tensor.
  std::vector<std::optional<Type>> results;
  // The operands' promoted dtype, and the same with integers promoted to the default float.
  DType common = DType::kF32;
  DType floating = DType::kF32;
  // What the user had asked for when the op was called.
  hlo::Precision precision = hlo::Precision::kHighest;
};

// Thrown by a lowering for arguments it does not cover, which then run on the CPU.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Call : public Signature {
 public:
  Call(Signature signature, ir::LoweringContext& context, const Ops& tensors, const Ops& scalars);

  hlo::Builder& builder() const { return context_.builder; }

  // A tensor or a number of any kind. Only what is asked for here is an operand of the node.
  Op tensor(Name name);
  Op tensor(Name name, DType dtype);
  Op tensor(const Operand& operand);
  // In the dtype that arithmetic on it is carried out in.
  Op widened(Name name);
  // For a matmul or a convolution: widened, unless the target multiplies half types.
  Op factor(Name name);
  // The 64 bits that fix this call's random numbers.
  Op random_key() const;

  // Writes an argument that the op does not return.
  void mutate(Name name, Op value);
  // Returns `indices` made safe for an axis of `size`; any that was not raises at the next read.
  Op checked_indices(Op indices, int64_t size);
  // The same for a scatter, which is to write nothing then. It spares a copy of the old value.
  Op checked_targets(Op indices, int64_t size);
  void raise_later(Op failed, const std::string& message);
  // Whether the data has made the call fail, so that its writes are to be undone. Absent if it
  // cannot.
  Op is_refused() const { return is_refused_; }

  const std::vector<bool>& tensors_read() const { return read_; }
  // Each names its argument by its position among the call's tensors.
  const std::vector<std::pair<size_t, Op>>& mutations() const { return mutations_; }

 private:
  Op report_outside(Op indices, int64_t size);
  void refuse_if(Op failed);

  ir::LoweringContext& context_;
  const Ops& tensors_;
  const Ops& scalars_;
  std::vector<bool> read_;
  std::vector<std::pair<size_t, Op>> mutations_;
  Op is_refused_;
};

}  // namespace torch_pjrt::ops
