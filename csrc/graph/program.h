// Compiled programs and their cache. Only the launcher's thread uses them.
#pragma once

#include <unordered_map>

#include "graph/cut.h"
#include "pjrt/client.h"

namespace torch_pjrt::graph {

// Which scalars of a program are constants, and which are run-time inputs.
class ScalarPlan {
 public:
  // Makes inputs of the scalars that are expected to move, or that `earlier` has seen move.
  ScalarPlan(const std::vector<Scalar>& scalars, const ScalarPlan* earlier);

  bool fits(const std::vector<Scalar>& scalars) const;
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

struct CompileOptions {
  pjrt::Options overrides;
  bool host_kernels = false;
};

class Program {
 public:
  Program(const pjrt::Client& client, const CompileOptions& options, const Cut& cut,
          ScalarPlan plan);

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

  ScalarPlan plan_;
  std::vector<ScalarInput> scalar_inputs_;
  std::vector<std::exception_ptr> errors_;
  pjrt::Executable executable_;
  int64_t bytes_needed_ = 0;
};

class ProgramCache {
 public:
  ProgramCache(const pjrt::Client& client, CompileOptions options, size_t capacity)
      : client_(client), options_(std::move(options)), capacity_(capacity) {}

  // Compiles on a miss. The reference lasts until the next call.
  Program& program_for(const Cut& cut);

 private:
  struct Entry {
    Program program;
    uint64_t last_use;
  };

  const pjrt::Client& client_;
  CompileOptions options_;
  size_t capacity_;
  std::unordered_map<Words, Entry, HashWords> entries_;
  uint64_t uses_ = 0;
};

}  // namespace torch_pjrt::graph
