#include "runtime/tiering.h"

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_set>
#include <utility>

#include "compile/inlining.h"

namespace torch_pjrt::runtime {
namespace {

// Measured on two cores, in nanoseconds. Repeated layers are compiled once, so it is the distinct
// primitives that count most.
constexpr int64_t kToCompileAnything = 30'000'000;
constexpr int64_t kToCompilePrimitive = 15'000'000;
constexpr int64_t kToCompileNode = 100'000;
constexpr int64_t kToLaunch = 100'000;
constexpr int64_t kToDispatchNode = 1'500;
constexpr int64_t kBytesPerNanosecond = 20;
constexpr int64_t kMultiplicationsPerNanosecond = 80;
// The saving is only a guess, so a program that runs this often is compiled if it matters at all.
constexpr int64_t kMostInterpretedRuns = 90;

std::vector<NodeRange> hot_stretches(const ir::Graph& graph,
                                     const std::vector<uint64_t>& fingerprints, int64_t runs) {
  std::vector<bool> is_steady;
  for (size_t i = 0; i < fingerprints.size(); ++i)
    is_steady.push_back(fingerprints[i] != 0 && !graph.nodes[i].primitive->has_effect());
  std::vector<NodeRange> ranges = ranges_of(is_steady);
  // Equal stretches, such as those of each layer, repay one compilation together.
  const auto key_of = [&](NodeRange range) {
    return CacheKey(fingerprints.begin() + range.begin, fingerprints.begin() + range.end);
  };
  std::map<CacheKey, int64_t> copies;
  for (NodeRange range : ranges) ++copies[key_of(range)];
  std::erase_if(ranges, [&](NodeRange range) {
    const Estimate estimate(std::span(graph.nodes).subspan(range.begin, range.end - range.begin));
    // A stage is put together anew on each run, which takes back some of the saving.
    const int64_t saving =
        estimate.saving - static_cast<int64_t>(range.end - range.begin) * kToDispatchNode / 2;
    return runs * copies[key_of(range)] * saving < estimate.to_compile;
  });
  return ranges;
}

}  // namespace

int64_t nanoseconds_to_interpret(const ir::Primitive& primitive) {
  return kToDispatchNode * primitive.length + primitive.traffic / kBytesPerNanosecond +
         primitive.multiplications / kMultiplicationsPerNanosecond;
}

Estimate::Estimate(std::span<const ir::Node> nodes)
    : to_compile(kToCompileAnything), saving(-kToLaunch) {
  std::unordered_set<const ir::Primitive*> distinct;
  bool follows_elementwise = false;
  for (const ir::Node& node : nodes) {
    const int64_t in_memory = node.primitive->traffic / kBytesPerNanosecond;
    const bool is_elementwise = compile::is_elementwise(*node.primitive);
    to_compile +=
        kToCompileNode + (distinct.insert(node.primitive.get()).second ? kToCompilePrimitive : 0);
    to_interpret += nanoseconds_to_interpret(*node.primitive);
    // Fusion spares some of the trips through memory.
    saving += kToDispatchNode + (is_elementwise && follows_elementwise ? in_memory / 2 : 0);
    follows_elementwise = is_elementwise;
  }
}

bool Estimate::is_hot_after(int64_t runs) const {
  const bool has_little_to_lose = saving > -to_interpret / 16;
  return runs * saving >= to_compile || (runs >= kMostInterpretedRuns && has_little_to_lose &&
                                         8 * runs * to_interpret >= to_compile);
}

const std::vector<NodeRange>& SteadyStages::note_run(const ir::Graph& graph) {
  constexpr size_t kMostNodes = size_t{1} << 20;
  uint64_t names = graph.nodes.size();
  for (const ir::Node& node : graph.nodes) names = scramble(names + node.primitive->name_hash);
  if (nodes_ > kMostNodes) *this = {};
  Family& family = families_[names];
  std::vector<uint64_t>& fingerprints = family.fingerprints;
  if (fingerprints.size() != graph.nodes.size()) {
    family = {};
    for (const ir::Node& node : graph.nodes) fingerprints.push_back(node.primitive->fingerprint);
    nodes_ += fingerprints.size();
  }
  bool has_changed = false;
  bool is_all_steady = true;
  for (size_t i = 0; i < fingerprints.size(); ++i) {
    if (fingerprints[i] == graph.nodes[i].primitive->fingerprint) continue;
    has_changed = std::exchange(fingerprints[i], 0) != 0 || has_changed;
    is_all_steady = false;
  }
  ++family.runs;
  // A graph that never changes is compiled whole, once it is hot.
  const bool is_due = std::has_single_bit(static_cast<uint64_t>(family.runs)) && family.runs >= 8;
  if (!is_all_steady && (is_due || (has_changed && !family.hot.empty())))
    family.hot = hot_stretches(graph, fingerprints, family.runs);
  return family.hot;
}

std::vector<NodeRange> ranges_of(const std::vector<bool>& is_chosen, size_t longest) {
  std::vector<NodeRange> ranges;
  for (size_t i = 0; i < is_chosen.size(); ++i) {
    if (!is_chosen[i]) continue;
    if (ranges.empty() || ranges.back().end != i || i - ranges.back().begin == longest)
      ranges.push_back({i, i});
    ++ranges.back().end;
  }
  return ranges;
}

}  // namespace torch_pjrt::runtime
