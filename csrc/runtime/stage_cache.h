// The compiled parts of programs that are otherwise interpreted. Equal parts share their code,
// within a program and between programs.
#pragma once

#include <unordered_map>

#include "compile/scalar_plan.h"
#include "runtime/compiled_code.h"

namespace torch_pjrt::runtime {

class StageCache {
 public:
  explicit StageCache(compile::Executables& executables) : executables_(executables) {}

  // Compiles on a miss. `stage` has no parameters: its scalars have their values.
  Outcome run(ir::Computation stage, std::span<const Argument> arguments);
  void clear() { entries_.clear(); }

 private:
  struct Entry {
    compile::ScalarPlan plan;
    // It keeps the primitives alive, and so the key valid.
    ir::Computation computation;
    CompiledCode code;
  };

  compile::Executables& executables_;
  std::unordered_map<CacheKey, Entry, CacheKeyHash> entries_;
};

}  // namespace torch_pjrt::runtime
