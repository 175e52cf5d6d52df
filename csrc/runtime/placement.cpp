#include "runtime/placement.h"

#include "runtime/tiering.h"

namespace torch_pjrt::runtime {

Placement::Choice Placement::choose(const ir::Graph& graph) {
  // In nanoseconds. A sync should return at once, and a thread cannot be interrupted inside a task.
  constexpr int64_t kUnnoticed = 500'000;
  constexpr int64_t kLongestUninterrupted = 500'000'000;
  bool has_peers = false;
  int64_t work = 0;
  uint64_t fingerprint = 0;
  for (const ir::Node& node : graph.nodes) {
    if (node.primitive->marking != ir::Primitive::Marking::kNone)
      return {Launcher::Start::kAtOnce, 0};
    if (node.primitive->has_peers()) {
      // Only an async node can be left unfinished if its peers are late.
      if (node.primitive->kind != ir::Primitive::Kind::kAsync) return {Launcher::Start::kAtOnce, 0};
      has_peers = true;
    }
    work += nanoseconds_to_interpret(*node.primitive);
    fingerprint += node.primitive->fingerprint;
  }
  if (has_peers)
    return {work <= kUnnoticed ? Launcher::Start::kPromptly : Launcher::Start::kAtOnce, 0};
  if (work <= kUnnoticed) return {Launcher::Start::kByHelp, fingerprint};
  std::scoped_lock lock(mutex_);
  const bool is_for_launcher = work > kLongestUninterrupted || compiled_.contains(fingerprint);
  return {is_for_launcher ? Launcher::Start::kAtOnce : Launcher::Start::kByWait, fingerprint};
}

void Placement::note_compiled(uint64_t fingerprint) {
  constexpr size_t kCapacity = 4096;
  std::scoped_lock lock(mutex_);
  if (compiled_.size() == kCapacity) compiled_.clear();
  compiled_.insert(fingerprint);
}

}  // namespace torch_pjrt::runtime
