// Writes one StableHLO function as text, in MLIR's generic syntax, which has changed least.
// hlo/elementwise.h and hlo/arrays.h hold the typed operations.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/sharding.h"
#include "base/type.h"
#include "hlo/target.h"

namespace torch_pjrt::hlo {

class Builder;
struct Origin;

// A value in the function being built. The default one is absent.
class Op {
 public:
  Op() = default;
  Op(Builder* builder, size_t id) : builder_(builder), id_(id) {}

  explicit operator bool() const { return builder_ != nullptr; }
  Builder& builder() const;
  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Dims& dims() const { return type().dims; }
  int64_t rank() const { return type().rank(); }
  int64_t numel() const { return type().numel(); }
  // Negative axes count from the end.
  int64_t dim(int64_t axis) const { return dims().at(axis < 0 ? axis + rank() : axis); }
  // The value of a scalar that was made by Builder::integer.
  std::optional<int64_t> known_integer() const;
  // Whether it depends on no parameter and no barrier, so that the compiler can work it out.
  bool is_constant() const;
  Origin& origin() const;
  // Whether its element `i` is worked out from element `i` of stored arrays, whatever its shape.
  bool& is_linear() const;
  // How the partitioner is expected to divide it, if that has been noted on this very value.
  std::optional<Sharding>& noted_sharding() const;
  std::string name() const { return '%' + std::to_string(id_); }

 private:
  Builder* builder_ = nullptr;
  size_t id_ = 0;
};

using Ops = std::vector<Op>;

// What a rearranged value was made from, so that a later op can start there.
struct Origin {
  enum Kind : uint8_t { kNone, kReshape, kTranspose, kBroadcast };

  Kind kind = kNone;
  Op source;
  // Of a transpose.
  Dims permutation;
};

class Builder {
 public:
  explicit Builder(Target target = {}) : target(std::move(target)) {}

  // The dtype that is written for this one.
  DType narrowed(DType dtype) const;

  // With `donated_to`, that result is written into this parameter's buffer.
  Op parameter(const Type& type, std::optional<size_t> donated_to = std::nullopt,
               const Sharding* sharding = nullptr);
  size_t parameter_count() const { return parameters_.size(); }
  Op integer(int64_t value, DType dtype = DType::kI64);
  Op real(double value, DType dtype);
  Op integers(const Dims& values);
  Op reals(const std::vector<double>& values, DType dtype);

  // `name` includes the dialect; `regions` come from region().
  Ops emit_many(std::string_view name, const Ops& operands, const std::vector<Type>& results,
                std::string_view attributes = "", std::string_view regions = "");
  Op emit(std::string_view name, const Ops& operands, const Type& result,
          std::string_view attributes = "", std::string_view regions = "");
  // A function, as reduce and while take. Only a loop's may use values from outside it.
  std::string region(const std::vector<Type>& parameters,
                     const std::function<Ops(const Ops&)>& body, bool is_loop = false);
  bool is_in_region() const { return region_depth_ > 0; }
  // A zero, negative if it is a float, whose value XLA's CPU backend cannot know. Absent for other
  // backends, and in a region that cannot use it. See hlo/guards.h.
  Op unknown_zero(DType dtype);

  // What is emitted from now on is marked as part of this op, and of this line if it is known.
  void locate(std::string_view op, std::string_view file, int line);

  // Functions, as text, that an op of this one refers to. The same text is added once.
  void add_functions(const std::string& text) { functions_.insert(text); }
  // `shardings` is empty, or has one for each result.
  std::string finish(const Ops& results, const std::vector<Sharding>& shardings = {}) const;

  Target target;
  // Whether the ops that are written now are of a user's manual region, or of a user's loop.
  bool is_in_manual_region = false;
  bool is_in_users_loop = false;
  // How the partitioner is expected to divide the first result of the node that is being written.
  std::optional<ShardedShape> planned_result;
  // For the products that are written from now on.
  Precision precision = Precision::kHighest;
  // Whether a lowering has said that float32 will not do.
  bool needs_doubles = false;
  // The largest CustomCall::workspace_bytes so far.
  int64_t kernel_bytes = 0;

 private:
  friend class Op;
  struct Definition {
    Type type;
    bool is_constant = false;
    bool is_linear = false;
    std::optional<int64_t> integer;
    Origin origin;
    std::optional<Sharding> sharding;
  };

  Op define(const Type& type);
  Op constant(const std::string& literal, const Type& type);

  std::deque<Definition> definitions_;  // A deque, so that Op::type() stays valid.
  std::vector<std::string> parameters_;
  std::string prologue_;  // What every region can use.
  std::string body_;
  std::set<std::string> functions_;
  std::map<DType, Op> unknown_zeros_;
  int region_depth_ = 0;
  bool is_in_closed_region_ = false;
  std::string location_;
};

// "array<i64: 1, 2>".
std::string array_attribute(const Dims& values);
std::string sharding_attribute(const Sharding& sharding);
// In quotes, with escapes.
std::string string_literal(std::string_view text);

}  // namespace torch_pjrt::hlo
