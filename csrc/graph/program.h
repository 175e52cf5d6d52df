// Compiled programs and their cache. Only the launcher's thread uses them.
#pragma once

#include <unordered_map>

#include "graph/executables.h"

namespace torch_pjrt::graph {

// What a cut is compiled to. However many stages it has, it counts as one execution.
class Program {
 public:
  Program(Executables& executables, const Cut& cut, ScalarPlan plan, int64_t number);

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
  // Comes before each run.
  void upload_scalars(const pjrt::Client& client, const Cut& cut);
  Outcome run(const Compiler& compiler, const Cut& cut);

 private:
  struct ScalarInput {
    int64_t bits = 0;
    pjrt::Buffer buffer;  // Kept while the value stays the same.
  };

  void measure_memory(const pjrt::Client& client, const Cut& cut);
  std::vector<pjrt::Buffer> run_alone(const Compiler& compiler, const Stage& stage,
                                      const pjrt::Buffer* operand, const Cut& cut) const;

  int64_t number_;
  double seconds_to_make_ = 0;
  bool is_from_disk_ = false;
  ScalarPlan plan_;
  std::vector<ScalarInput> scalar_inputs_;
  Stages stages_;
  std::vector<Executables::Shared> executables_;
  int64_t bytes_needed_ = 0;
};

class ProgramCache {
 public:
  ProgramCache(const Compiler& compiler, size_t capacity)
      : executables_(compiler), capacity_(capacity) {}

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

  Executables executables_;
  size_t capacity_;
  // A low estimate, since counting them is slow.
  int64_t spare_mappings_ = 0;
  std::unordered_map<Words, Entry, HashWords> entries_;
  uint64_t uses_ = 0;
  int64_t made_ = 0;
};

}  // namespace torch_pjrt::graph
