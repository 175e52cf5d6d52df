#pragma once

#include "compile/executables.h"
#include "compile/scalar_plan.h"
#include "compile/stages.h"
#include "trace/cut.h"

namespace torch_pjrt::runtime {

// What a cut is compiled to. However many stages it has, it counts as one execution. Only the
// launcher uses it.
class Program {
 public:
  Program(compile::Executables& executables, const trace::Cut& cut, compile::ScalarPlan plan,
          int64_t number);

  // Programs count from one, in the order they were made.
  int64_t number() const { return number_; }
  double seconds_to_make() const { return seconds_to_make_; }
  bool is_from_disk() const { return is_from_disk_; }
  const compile::ScalarPlan& plan() const { return plan_; }
  const std::shared_ptr<const ir::Computation>& computation() const { return computation_; }
  // The memory that a run takes beside that of its inputs.
  int64_t bytes_needed() const { return bytes_needed_; }

  struct Outcome {
    std::vector<pjrt::Buffer> outputs;
    // The first check that the data failed, if any; the outputs are there all the same.
    std::exception_ptr bad_data;
  };
  // Comes before each run.
  void upload_scalars(const pjrt::Client& client, const trace::Cut& cut);
  Outcome run(const compile::Compiler& compiler, const trace::Cut& cut);

 private:
  struct ScalarInput {
    int64_t bits = 0;
    pjrt::Buffer buffer;  // Kept while the value stays the same.
  };

  void measure_memory(const pjrt::Client& client);
  pjrt::Buffer run_standalone(const compile::Compiler& compiler, const compile::Stage& stage,
                              const pjrt::Buffer* operand) const;

  int64_t number_;
  double seconds_to_make_ = 0;
  bool is_from_disk_ = false;
  compile::ScalarPlan plan_;
  std::shared_ptr<const ir::Computation> computation_;
  std::vector<ScalarInput> scalar_inputs_;
  compile::Stages stages_;
  // Once they are compiled, all but the StableHLO itself.
  std::vector<compile::ProgramText> texts_;
  std::vector<compile::Executables::Shared> executables_;
  int64_t bytes_needed_ = 0;
};

}  // namespace torch_pjrt::runtime
