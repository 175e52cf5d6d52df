// Compiled programs and their cache. Only the launcher's thread uses them.
#pragma once

#include <unordered_map>

#include "graph/compiler.h"
#include "graph/cut.h"

namespace torch_pjrt::graph {

// Which scalars of a program are constants, and which are run-time inputs.
class ScalarPlan {
 public:
  // Makes inputs of the scalars that are expected to move, or that `earlier` has seen move.
  ScalarPlan(const std::vector<Scalar>& scalars, const ScalarPlan* earlier);

  bool fits(const std::vector<Scalar>& scalars) const;
  bool fits(const std::vector<Scalar>& scalars, size_t position) const;
  // The input that serves the scalar at `position`, unless it is a constant.
  std::optional<size_t> input_for(size_t position) const { return uses_[position].input; }
  // For each input, the position of the scalar that gives its value.
  const std::vector<size_t>& sources() const { return sources_; }

 private:
  struct Use {
    std::optional<size_t> input;
    int64_t constant = 0;
  };

  std::vector<Use> uses_;
  std::vector<size_t> sources_;
};

struct ProgramText {
  std::string stablehlo;
  // What its error word stands for.
  std::vector<std::exception_ptr> errors;
};
ProgramText write_program(const Cut& cut, const ScalarPlan& plan, const CompileOptions& options);

class Program {
 public:
  Program(const Compiler& compiler, const Cut& cut, ScalarPlan plan, int64_t number);

  // Programs count from one, in the order they were made.
  int64_t number() const { return number_; }
  double seconds_to_make() const { return seconds_to_make_; }
  bool is_from_disk() const { return is_from_disk_; }
  const ScalarPlan& plan() const { return plan_; }
  // The memory that a run takes beside that of its inputs.
  int64_t bytes_needed() const { return bytes_needed_; }

  struct Outcome {
    std::vector<pjrt::Buffer> outputs;
    // The first check that the data failed, if any; the outputs are there all the same.
    std::exception_ptr bad_data;
  };
  Outcome run(const pjrt::Client& client, const Cut& cut);

 private:
  struct ScalarInput {
    int64_t bits = 0;
    pjrt::Buffer buffer;  // Kept while the value stays the same.
  };

  int64_t number_;
  double seconds_to_make_ = 0;
  bool is_from_disk_ = false;
  ScalarPlan plan_;
  std::vector<ScalarInput> scalar_inputs_;
  std::vector<std::exception_ptr> errors_;
  pjrt::Executable executable_;
  int64_t bytes_needed_ = 0;
};

class ProgramCache {
 public:
  ProgramCache(const Compiler& compiler, size_t capacity)
      : compiler_(compiler), capacity_(capacity) {}

  // Compiles on a miss. The reference lasts until the next call.
  Program& program_for(const Cut& cut);
  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    Program program;
    uint64_t last_use;
  };

  void evict_oldest();
  void make_room_for_code(const Cut& cut);

  const Compiler& compiler_;
  size_t capacity_;
  // A low estimate, since counting them is slow.
  int64_t spare_mappings_ = 0;
  std::unordered_map<Words, Entry, HashWords> entries_;
  uint64_t uses_ = 0;
  int64_t made_ = 0;
};

}  // namespace torch_pjrt::graph
