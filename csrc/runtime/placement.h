// Decides which thread runs a recording. It changes speed, and never a result.
#pragma once

#include <mutex>
#include <unordered_set>

#include "ir/graph.h"
#include "runtime/launcher.h"

namespace torch_pjrt::runtime {

class Placement {
 public:
  struct Choice {
    Launcher::Start start;
    // Recognizes the next recording of the same ops.
    uint64_t fingerprint;
  };

  // For a device that interprets.
  Choice choose(const ir::Graph& graph);
  // Compiled programs go to the launcher, so that they run while the next is being recorded.
  void note_compiled(uint64_t fingerprint);

 private:
  std::mutex mutex_;
  std::unordered_set<uint64_t> compiled_;
};

}  // namespace torch_pjrt::runtime
