#pragma once

#include "compile/scalar_plan.h"
#include "runtime/compiled_code.h"
#include "runtime/replication.h"
#include "runtime/tiering.h"
#include "trace/cut.h"

namespace torch_pjrt::runtime {

// What is known of the cuts that have one key and fit one plan: their computation, how often it has
// run, and its code once it has been compiled. Only the launcher uses it.
class Program {
 public:
  // `runs` are those of the program that this one replaces, whose plan no longer fits.
  Program(const trace::Cut& cut, compile::ScalarPlan plan, int64_t number, int64_t runs);

  // Programs count from one, in the order they were made.
  int64_t number() const { return number_; }
  const compile::ScalarPlan& plan() const { return plan_; }
  const std::shared_ptr<const ir::Computation>& computation() const { return computation_; }
  int64_t runs() const { return runs_; }
  void count_run() { ++runs_; }

  void compile(compile::Executables& executables);
  // Null until it is compiled.
  CompiledCode* code() const { return code_.get(); }
  // Whether it has not run since it was compiled.
  bool is_freshly_compiled() const { return code_ && runs_when_compiled_ == runs_; }

  // The computation without calls, as the interpreter takes it.
  const ir::Computation& flat();
  bool can_be_interpreted();
  int64_t bytes_to_interpret();
  // Whether it is worth compiling, now or after so many more runs.
  bool is_hot(int64_t more_runs = 0);
  // Null if nothing in the cut is replicated.
  const Replication* replication(const trace::Cut& cut);

 private:
  int64_t number_;
  compile::ScalarPlan plan_;
  std::shared_ptr<const ir::Computation> computation_;
  bool has_peers_;
  bool is_partitioned_;
  int64_t runs_;
  int64_t runs_when_compiled_ = 0;
  std::unique_ptr<CompiledCode> code_;

  // These are worked out when they are first wanted.
  std::shared_ptr<const ir::Computation> flat_;
  std::optional<int64_t> bytes_to_interpret_;
  std::optional<Estimate> estimate_;
  std::optional<Replication> replication_;
};

}  // namespace torch_pjrt::runtime
