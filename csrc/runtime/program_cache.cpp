#include "runtime/program_cache.h"

#include <algorithm>

#include "base/metrics.h"
#include "base/process.h"
#include "runtime/cost.h"

namespace torch_pjrt::runtime {
namespace {

// These count as in PyTorch/XLA, where every new program is compiled.
void count_new_program(const trace::Cut& cut, bool is_from_disk, int64_t nanoseconds) {
  static Metric& time = metric("CompileTime");
  static Metric& eager_time = metric("EagerOpCompileTime");
  static Metric& aliases = metric("InputOutputAliasCount");
  static Counter& handles = counter("CreateCompileHandles");
  if (!is_from_disk) (cut.cause.kind == trace::Cause::kEager ? eager_time : time).add(nanoseconds);
  ++handles;
  aliases.add(std::ranges::count_if(
      cut.inputs, [](const trace::Cut::Input& input) { return input.read && input.donated_to; }));
}

}  // namespace

void ProgramCache::evict_oldest() {
  entries_.erase(std::ranges::min_element(entries_, {},
                                          [](const auto& entry) { return entry.second.last_use; }));
}

// Programs that run once may come by the thousand. They must neither fill the memory nor push out
// those that have been compiled, so the older half of them is dropped from time to time.
void ProgramCache::make_room_for_program(const trace::Cut& cut) {
  constexpr size_t kMostNewNodes = 100'000;
  new_nodes_ += cut.graph.nodes.size();
  if (entries_.size() < capacity_ && new_nodes_ < kMostNewNodes) return;
  new_nodes_ = 0;
  std::vector<uint64_t> uses;
  for (const auto& [key, entry] : entries_) {
    if (entry.program.code() == nullptr) uses.push_back(entry.last_use);
  }
  if (uses.size() > std::min<size_t>(capacity_ / 4, 16)) {
    std::ranges::sort(uses);
    std::erase_if(entries_, [&](const auto& each) {
      return each.second.program.code() == nullptr && each.second.last_use < uses[uses.size() / 2];
    });
  }
  if (entries_.size() >= capacity_) evict_oldest();
}

// The CPU plugin maps three regions of memory for each of a program's kernels, and crashes when
// Linux allows the process no more. That can take as few as thirty large programs.
void ProgramCache::make_room_for_code(const trace::Cut& cut) {
  constexpr int64_t kMostPerOp = 64;
  // The newest entry may be the one that is to be compiled.
  while (spare_mappings_ <= 0 && (spare_mappings_ = spare_mappings()) <= 0 && entries_.size() > 1) {
    for (size_t count = entries_.size() / 8 + 1; count > 0; --count) evict_oldest();
  }
  for (const ir::Node& node : cut.graph.nodes)
    spare_mappings_ -= kMostPerOp * node.primitive->length;
}

void ProgramCache::compile_if_due(Program& program, const trace::Cut& cut, ExecutorChoice choice) {
  if (program.code() != nullptr) return;
  if (choice == ExecutorChoice::kCompile || !program.can_be_interpreted() ||
      (choice == ExecutorChoice::kAuto && program.is_hot())) {
    const ScopedCost cost(Cost::kCompiling, cut.cause.site);
    make_room_for_code(cut);
    program.compile(executables_);
  }
}

Program& ProgramCache::program_for(const trace::Cut& cut, ExecutorChoice choice) {
  static Counter& hits = counter("CachedCompile");
  static Counter& misses = counter("UncachedCompile");
  CacheKey key = cut.key();
  const auto found = entries_.find(key);
  Program* earlier = found == entries_.end() ? nullptr : &found->second.program;
  if (earlier != nullptr && earlier->plan().fits(cut.graph.scalars)) {
    ++hits;
    found->second.last_use = ++uses_;
    compile_if_due(*earlier, cut, choice);
    return *earlier;
  }
  const Stopwatch stopwatch;
  Program program(cut,
                  compile::ScalarPlan(cut.graph, earlier != nullptr ? &earlier->plan() : nullptr),
                  made_ + 1, earlier != nullptr ? earlier->runs() : 0);
  compile_if_due(program, cut, choice);
  ++made_;
  const bool is_from_disk = program.code() != nullptr && program.code()->is_from_disk();
  ++(is_from_disk ? hits : misses);
  count_new_program(cut, is_from_disk, stopwatch.nanoseconds());
  make_room_for_program(cut);
  return entries_.insert_or_assign(std::move(key), Entry{std::move(program), ++uses_})
      .first->second.program;
}

}  // namespace torch_pjrt::runtime
