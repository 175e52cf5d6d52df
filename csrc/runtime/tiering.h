// Decides what is worth compiling. It goes by counts and by estimates from shapes, never by a
// clock: the executors round differently, so the same script must choose alike in every run.
#pragma once

#include <unordered_map>

#include "runtime/interpreter.h"

namespace torch_pjrt::runtime {

// The values of TORCH_PJRT_EXECUTOR. The last is for tests: it compiles stretches at random.
enum class ExecutorChoice : uint8_t { kAuto, kCompile, kInterpret, kVerify, kAlternate };

// A rough guess.
int64_t nanoseconds_to_interpret(const ir::Primitive& primitive);

// Rough times, in nanoseconds.
struct Estimate {
  explicit Estimate(std::span<const ir::Node> nodes);

  // Whether compiling has come to be worth its cost, after so many interpreted runs.
  bool is_hot_after(int64_t runs) const;

  int64_t to_compile = 0;
  int64_t to_interpret = 0;
  // What a compiled run takes less.
  int64_t saving = 0;
};

// Finds the stretches that stay the same in steps whose other shapes keep changing. Graphs with the
// same ops in the same order are a family, in which a node is steady until its primitive changes.
class SteadyStages {
 public:
  // Counts a run, and returns its hot stretches.
  const std::vector<NodeRange>& note_run(const ir::Graph& graph);

 private:
  struct Family {
    // Zero for a node that has changed.
    std::vector<uint64_t> fingerprints;
    int64_t runs = 0;
    std::vector<NodeRange> hot;
  };

  std::unordered_map<uint64_t, Family> families_;
  size_t nodes_ = 0;
};

// The runs of chosen nodes, divided so that none is longer than `longest`.
std::vector<NodeRange> ranges_of(const std::vector<bool>& is_chosen,
                                 size_t longest = std::numeric_limits<size_t>::max());

}  // namespace torch_pjrt::runtime
