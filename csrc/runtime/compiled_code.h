#pragma once

#include "compile/executables.h"
#include "compile/stages.h"

namespace torch_pjrt::runtime {

// The buffer for one input of a computation.
struct Argument {
  pjrt::Buffer* buffer;
  // Whether the run may free or overwrite it.
  bool is_owned;
};

struct Outcome {
  std::vector<pjrt::Buffer> outputs;
  // The first check that the data failed, if any; the outputs are there all the same.
  std::exception_ptr bad_data;
};

// A computation as XLA has compiled it: an executable for each stage.
class CompiledCode {
 public:
  CompiledCode(compile::Executables& executables, const ir::Computation& computation);

  int64_t nanoseconds_to_make() const { return nanoseconds_to_make_; }
  bool is_from_disk() const { return is_from_disk_; }
  // The memory that a run takes beside that of its inputs, and the part of it that is no output.
  int64_t bytes_needed() const { return bytes_needed_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }
  // Whether some stage takes over the input's buffer.
  bool takes(size_t input) const { return is_taken_[input]; }

  // Comes before each run, with a value for each parameter.
  void upload_parameters(std::span<const ir::Scalar> values);
  Outcome run(std::span<const Argument> arguments);

 private:
  struct Parameter {
    int64_t bits = 0;
    pjrt::Buffer buffer;  // Kept while the value stays the same.
  };

  void measure_memory();
  pjrt::Buffer run_standalone(const compile::Stage& stage, const pjrt::Buffer* operand) const;

  const compile::Compiler& compiler_;
  std::vector<ir::Computation::Input> inputs_;
  size_t output_count_;
  std::vector<bool> is_taken_;
  std::vector<Parameter> parameters_;
  compile::Stages stages_;
  // Once they are compiled, all but the StableHLO itself.
  std::vector<compile::ProgramText> texts_;
  std::vector<compile::Executables::Shared> executables_;
  int64_t nanoseconds_to_make_ = 0;
  bool is_from_disk_ = false;
  int64_t bytes_needed_ = 0;
  int64_t scratch_bytes_ = 0;
};

}  // namespace torch_pjrt::runtime
