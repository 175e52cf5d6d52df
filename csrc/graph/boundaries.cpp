#include "graph/boundaries.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

namespace torch_pjrt::graph {
namespace {

// What a launch takes to pass one more array, as the bytes that could be written meanwhile.
constexpr int64_t kBytesPerArray = 16 << 10;
// An array that is used further off, such as a saved activation, crosses a boundary anyway.
constexpr size_t kNearby = 32;
// A period is suspected wherever so many nodes in a row have been seen before.
constexpr size_t kClue = 4;
constexpr size_t kMostSuspects = 16;
// Repeats that are launched together are compiled together, so only a few are.
constexpr size_t kMostTurns = 6;

// For each result, the first and the last node that reads it.
struct Readers {
  explicit Readers(const Graph& graph)
      : first(graph.result_count, graph.nodes.size()), last(graph.result_count) {
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      for (Ref ref : graph.operands_of(graph.nodes[i])) {
        if (is_input(ref)) continue;
        first[ref] = std::min(first[ref], i);
        last[ref] = i;
      }
    }
  }

  std::vector<size_t> first;
  std::vector<size_t> last;
};

// Equal for nodes that would be written alike.
std::vector<uint64_t> fingerprints_of(const Graph& graph) {
  std::vector<uint64_t> fingerprints;
  for (const Node& node : graph.nodes) {
    Words words = {node.pattern->id};
    for (const Scalar& scalar : graph.scalars_of(node))
      words.push_back(scalar.moves ? -1 : scalar.bits);
    fingerprints.push_back(HashWords()(words));
  }
  return fingerprints;
}

// For each position, the memory traffic that a boundary there would add.
std::vector<int64_t> costs_of(const Graph& graph, const Readers& readers) {
  std::vector<int64_t> changes(graph.nodes.size() + 1);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (Ref ref = graph.nodes[i].first_result; ref < graph.nodes[i].end_result(); ++ref) {
      if (readers.last[ref] <= i || readers.last[ref] > i + kNearby) continue;
      const int64_t cost = graph.result(ref).bytes() + kBytesPerArray;
      changes[i + 1] += cost;
      changes[readers.last[ref] + 1] -= cost;
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

// A stage finishes the collectives that it has started. Ranks may start those of different groups
// in different orders, so all that were to be under way together must be in one stage.
std::vector<bool> forbidden_positions(const Graph& graph, const Readers& readers) {
  std::vector<size_t> effects;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (graph.nodes[i].pattern->abandon) effects.push_back(i);
  }
  std::vector<bool> forbidden(graph.nodes.size() + 1);
  for (auto effect = effects.begin(); effect != effects.end(); ++effect) {
    const Node& node = graph.nodes[*effect];
    if (!node.pattern->finish) continue;
    size_t finished = graph.nodes.size();
    for (Ref ref = node.first_result; ref < node.end_result(); ++ref) {
      finished = std::min(finished, readers.first[ref]);
    }
    size_t end = *effect;
    for (auto later = effect + 1; later != effects.end() && *later < finished; ++later) {
      const std::optional<int64_t>& group = graph.nodes[*later].pattern->group;
      if (!group || group != node.pattern->group) end = *later;
    }
    std::fill(forbidden.begin() + *effect + 1, forbidden.begin() + end + 1, true);
  }
  return forbidden;
}

class Divider {
 public:
  Divider(const Graph& graph, const Readers& readers, size_t longest)
      : graph_(graph),
        fingerprints_(fingerprints_of(graph)),
        costs_(costs_of(graph, readers)),
        longest_(longest),
        shortest_(std::max<size_t>(longest / 12, 1)) {}

  // Appends the boundaries after `begin`, up to and with `end`.
  void divide(size_t begin, size_t end, std::vector<size_t>& boundaries) const {
    if (begin == end) return;
    Repeat repeat = best_repeat(begin, end);
    if (repeat.count < 2) {
      // From the left, so that cuts which start alike, as the first two steps do, share stages.
      while (end - begin > longest_) {
        boundaries.push_back(begin = cheapest(begin + (longest_ + 1) / 2, begin + longest_));
      }
      boundaries.push_back(end);
      return;
    }
    divide(begin, repeat.start, boundaries);
    std::vector<size_t> within;
    if (repeat.period > longest_) {
      divide(repeat.start, repeat.start + repeat.period, within);
    } else {
      const size_t turns = turns_in_stage(repeat);
      repeat = {repeat.start, repeat.period * turns, repeat.count / turns};
      within = {repeat.start + repeat.period};
    }
    for (size_t i = 0; i < repeat.count; ++i) {
      for (size_t boundary : within) boundaries.push_back(boundary + i * repeat.period);
    }
    divide(boundaries.back(), end, boundaries);
  }

 private:
  struct Repeat {
    size_t nodes_spared() const { return count < 2 ? 0 : (count - 1) * period; }

    size_t start = 0;
    size_t period = 0;
    size_t count = 0;
  };

  // A turn over small arrays takes less time than its launch.
  size_t turns_in_stage(const Repeat& repeat) const {
    int64_t excess = 0;
    for (const Node& node : std::span(graph_.nodes).subspan(repeat.start, repeat.period)) {
      for (const Geometry& result : node.pattern->results)
        excess += result.stored.bytes() - kBytesPerArray;
    }
    const size_t room = std::min(repeat.count / 3, 2 * longest_ / repeat.period);
    return excess > 0 ? 1 : std::clamp<size_t>(room, 1, kMostTurns);
  }

  // Both ends are included.
  size_t cheapest(size_t first, size_t last, size_t shift = 0) const {
    const auto costs = costs_.begin() + shift;
    return std::min_element(costs + first, costs + last + 1) - costs;
  }

  std::vector<size_t> suspected_periods(size_t begin, size_t end) const {
    std::unordered_map<uint64_t, size_t> last_seen;
    std::map<size_t, int64_t> votes;
    for (size_t i = begin; i + kClue <= end; ++i) {
      uint64_t clue = 0;
      for (size_t j = i; j < i + kClue; ++j) clue = scramble(clue ^ fingerprints_[j]);
      const auto [seen, is_new] = last_seen.try_emplace(clue, i);
      if (!is_new) ++votes[i - std::exchange(seen->second, i)];
    }
    std::vector<size_t> periods;
    for (const auto& [period, count] : votes) periods.push_back(period);
    std::ranges::stable_sort(periods, std::greater(), [&](size_t period) { return votes[period]; });
    periods.resize(std::min(periods.size(), kMostSuspects));
    return periods;
  }

  Repeat best_repeat(size_t begin, size_t end) const {
    Repeat best;
    for (size_t period : suspected_periods(begin, end)) {
      // A very short loop is worth neither a launch nor a trip through memory for each turn.
      const size_t stage =
          period >= shortest_ ? period : std::max<size_t>(longest_ / 2 / period, 1) * period;
      for (size_t i = begin, start = begin; i + period <= end; ++i) {
        if (i + period < end && fingerprints_[i] == fingerprints_[i + period]) continue;
        const size_t length = i + period - start;
        const Repeat repeat{start, stage, length / stage};
        if (repeat.nodes_spared() > best.nodes_spared()) {
          best = repeat;
          best.start = cheapest(start, start + length % stage, stage);
        }
        start = i + 1;
      }
    }
    return best;
  }

  const Graph& graph_;
  std::vector<uint64_t> fingerprints_;
  std::vector<int64_t> costs_;
  size_t longest_;
  size_t shortest_;
};

}  // namespace

std::vector<size_t> choose_boundaries(const Listing& listing, size_t longest, size_t wanted) {
  const Graph& graph = listing.graph;
  const Readers readers(graph);
  std::vector<size_t> boundaries;
  const Divider divider(graph, readers, longest);
  size_t begin = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (!graph.nodes[i].pattern->run_alone) continue;
    divider.divide(begin, i, boundaries);
    boundaries.push_back(begin = i + 1);
  }
  if (begin == 0 && graph.nodes.size() <= 2 * longest)
    divider.divide(0, begin = wanted, boundaries);
  divider.divide(begin, graph.nodes.size(), boundaries);
  const std::vector<bool> forbidden = forbidden_positions(graph, readers);
  for (size_t& boundary : boundaries) {
    while (forbidden[boundary]) ++boundary;
  }
  boundaries.erase(std::ranges::unique(boundaries).begin(), boundaries.end());
  return boundaries;
}

}  // namespace torch_pjrt::graph
