// A cut is a recorded graph that has been taken off the tape, with the values that it reads and
// those that it must compute. Only the launcher touches it from then on.
#pragma once

#include <optional>
#include <vector>

#include "ir/computation.h"
#include "trace/value.h"

namespace torch_pjrt::trace {

// Why a cut was made.
struct Cause {
  enum Kind : uint8_t { kAsked, kRead, kFallback, kLength, kEager, kPeers, kMemory };

  static Cause here(Kind kind, std::string text) {
    return {kind, std::move(text), SiteTracking::here()};
  }

  Kind kind = kAsked;
  // Follows the word "because".
  std::string text;
  const Site* site = nullptr;
};

struct Cut {
  struct Input {
    ValuePtr value;
    // When the cut was made, nothing held the value, and no other recording read it.
    bool donatable;
    bool read = true;
    std::optional<size_t> donated_to;
    // What held it then.
    int holders = 0;
    std::vector<Sharing> sharings;
  };
  struct Output {
    ValuePtr value;
    ir::Ref ref;
    ir::Ref predecessor;
  };

  // Reduces the cut to what has to run, numbered so that equal work has equal keys, and pairs the
  // donatable inputs with outputs. What depends on a failed input fails, and the rest stays.
  void prepare();
  // The same for a cut that will never run. No value fails, and no effect is abandoned.
  void prepare_preview();
  // Reduces a preview that is only looked at. No value fails, and no effect is abandoned.
  void keep_only_what_outputs_need();
  // Null unless a node that has to run reads a value that was lost for want of memory.
  std::exception_ptr error_of_lost_input() const;
  // The work of a prepared cut, apart from its values. It has no parameters yet.
  ir::Computation computation() const;
  // Everything that decides the program, but for the values of the scalars.
  CacheKey key() const;
  // Fails every output and abandons every effect.
  void fail(const std::exception_ptr& error);

  ir::Graph graph;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  Cause cause;
};

// Tells the node's effect, if it has one, that it will never run.
void abandon(const ir::Graph& graph, const ir::Node& node, const std::exception_ptr& error);

}  // namespace torch_pjrt::trace
