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

// A program that an accelerator has been given, and may still be running.
struct Launches {
  struct Check {
    pjrt::Buffer error_word;
    std::vector<std::exception_ptr> errors;
  };

  // Throws if the program has failed. Else returns the first check that the data failed, if any.
  std::exception_ptr finish(const pjrt::Client& client) const;

  pjrt::Events events;
  std::vector<Check> checks;
};

struct Outcome {
  std::vector<pjrt::Buffer> outputs;
  // The first check that the data failed, if any; the outputs are there all the same.
  std::exception_ptr bad_data;
  // If set, it is for these to tell of bad data.
  std::optional<Launches> launches;
};

// A computation as XLA has compiled it: an executable for each stage.
class CompiledCode {
 public:
  CompiledCode(compile::Executables& executables, const ir::Computation& computation);

  int64_t nanoseconds_to_make() const { return nanoseconds_to_make_; }
  bool is_from_disk() const { return is_from_disk_; }
  // The memory that a run takes beside that of its inputs, and the part of it that is no output.
  int64_t bytes_needed() const { return memory_.bytes; }
  int64_t scratch_bytes() const { return memory_.scratch_bytes; }
  // Whether some stage takes over the input's buffer.
  bool takes(size_t input) const { return is_taken_[input]; }

  // An array that each device of a partitioned program holds whole.
  struct WholeArray {
    Dims dims;
    // What makes it, or for a gather what needs it. Empty for an input.
    std::string op;
    const Site* site;
  };
  bool is_partitioned() const { return is_partitioned_; }
  // Those of the program's inputs and outputs, and between its stages, that are not small.
  const std::vector<WholeArray>& replicated_arrays() const { return replicated_arrays_; }
  // These may be whole along some axes only. They are read from the executables at each call.
  std::vector<WholeArray> gathered_arrays() const;

  // Comes before each run, with a value for each parameter.
  void upload_parameters(std::span<const ir::Scalar> values);
  Outcome run(std::span<const Argument> arguments);

 private:
  struct Parameter {
    int64_t bits = 0;
    pjrt::Buffer buffer;  // Kept while the value stays the same.
  };

  void measure_memory();
  pjrt::Buffer run_standalone(const compile::Stage& stage, const pjrt::Buffer* operand,
                              pjrt::Events* queue) const;
  void add_parameters(size_t stage, std::vector<PJRT_Buffer*>& handles) const;
  void note_replicated_arrays();
  std::vector<pjrt::Buffer> run_partitioned(size_t stage, std::span<pjrt::Buffer* const> arrays,
                                            pjrt::Events* queue);

  const compile::Compiler& compiler_;
  std::vector<ir::Computation::Input> inputs_;
  size_t output_count_;
  std::vector<bool> is_taken_;
  std::vector<Parameter> parameters_;
  // If so, the stages keep their computations.
  bool is_partitioned_;
  std::vector<WholeArray> replicated_arrays_;
  // Where parameters are packed: all of them, and for each stage the numbers of its own.
  bool packs_parameters_;
  pjrt::Buffer packed_;
  std::vector<pjrt::Buffer> parameter_numbers_;
  compile::Stages stages_;
  // Once they are compiled, all but the StableHLO itself.
  std::vector<compile::ProgramText> texts_;
  std::vector<compile::Executables::Shared> executables_;
  int64_t nanoseconds_to_make_ = 0;
  bool is_from_disk_ = false;
  compile::MemoryNeed memory_;
};

}  // namespace torch_pjrt::runtime
