// A tuned kernel does on the CPU what XLA's own code does slowly. Its arguments are declared once,
// beside its code, and are checked both where a call is written and where it arrives.
#pragma once

#include <functional>
#include <initializer_list>
#include <span>

#include "hlo/builder.h"

namespace torch_pjrt::cpu {

struct Array {
  void* data;
  DType dtype;
  std::span<const int64_t> dims;
  // Empty for a dense row-major array. Only a kernel that says so takes another.
  std::span<const int64_t> strides = {};
};

// The threads that a kernel may use.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;
  virtual int64_t size() const = 0;
  // Calls `work` with each number below `count`, on this thread and any others that are free.
  virtual void run(int64_t count, const std::function<void(int64_t)>& work) const = 0;
};

struct KernelCall {
  const Array& operand(size_t index) const { return operands[index]; }
  const Array& result(size_t index) const { return results[index]; }

  std::span<const Array> operands;
  std::span<const Array> results;
  // Integers that are fixed when the call is written.
  std::span<const int64_t> config;
  const ThreadPool& threads;
};

// What an argument must be. An absent dtype or rank may be any.
struct ArraySpec {
  std::optional<DType> dtype;
  std::optional<int64_t> rank;
  // Only the last argument may be left out, or given any number of times.
  bool is_optional = false;
  bool repeats = false;
};

constexpr ArraySpec f32(std::optional<int64_t> rank = std::nullopt) { return {DType::kF32, rank}; }
constexpr ArraySpec any(std::optional<int64_t> rank = std::nullopt) { return {std::nullopt, rank}; }

struct Kernel {
  // Writes a call into the operands' function. `workspace_bytes` is what it allocates for itself.
  hlo::Ops lower(const hlo::Ops& arrays, const Dims& config, std::vector<Type> types,
                 int64_t workspace_bytes = 0) const;
  // Checks the call, and runs it.
  void operator()(const KernelCall& call) const;

  const char* name;
  std::initializer_list<ArraySpec> operands;
  std::initializer_list<ArraySpec> results;
  void (*run)(const KernelCall&);
  // So many results, from the first, are written over the operands in the same positions.
  int in_place = 0;
  // Whether it lets the first result be either over the first operand or apart from it.
  bool may_overwrite = false;
};

}  // namespace torch_pjrt::cpu
