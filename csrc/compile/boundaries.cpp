#include "compile/boundaries.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>
#include <utility>

namespace torch_pjrt::compile {
namespace {

// What a launch takes to pass one more array, as the bytes that could be written meanwhile.
constexpr int64_t kBytesPerArray = 16 << 10;
// An array that is used further off, such as a saved activation, crosses a boundary anyway.
constexpr size_t kNearby = 32;
// Wherever so many nodes in a row have been seen before, the distance is a vote for a period.
constexpr size_t kWindow = 4;
constexpr size_t kMostCandidates = 16;
// Repeats that are launched together are compiled together, so only a few are.
constexpr size_t kMostPeriods = 6;

// For each result, the first and the last node that reads it.
struct Readers {
  explicit Readers(const ir::Graph& graph)
      : first(graph.result_count, graph.nodes.size()), last(graph.result_count) {
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      for (ir::Ref ref : graph.operands_of(graph.nodes[i])) {
        if (ir::is_input(ref)) continue;
        first[ref] = std::min(first[ref], i);
        last[ref] = i;
      }
    }
  }

  std::vector<size_t> first;
  std::vector<size_t> last;
};

// Equal for nodes that would be written alike.
std::vector<uint64_t> fingerprints_of(const ir::Graph& graph) {
  std::vector<uint64_t> fingerprints;
  for (const ir::Node& node : graph.nodes) {
    CacheKey key = {node.primitive->id};
    for (const ir::Scalar& scalar : graph.scalars_of(node))
      key.push_back(scalar.parameter ? -1 : scalar.bits);
    fingerprints.push_back(CacheKeyHash()(key));
  }
  return fingerprints;
}

// For each position, the memory traffic that a boundary there would add.
std::vector<int64_t> costs_of(const ir::Graph& graph, const Readers& readers) {
  std::vector<int64_t> changes(graph.nodes.size() + 1);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (ir::Ref ref = graph.nodes[i].first_result; ref < graph.nodes[i].end_result(); ++ref) {
      if (readers.last[ref] <= i || readers.last[ref] > i + kNearby) continue;
      const int64_t cost = graph.result(ref).bytes() + kBytesPerArray;
      changes[i + 1] += cost;
      changes[readers.last[ref] + 1] -= cost;
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

// Equal only for nodes of one group, whatever the parameters are in a later run.
std::optional<int64_t> group_of(const ir::Graph& graph, const ir::Node& node) {
  const std::optional<ir::Effect>& effect = node.primitive->effect;
  if (!effect || !effect->is_ordered_in_group) return std::nullopt;
  const ir::Scalar& group = graph.scalars_of(node).back();
  return group.parameter ? ~int64_t{*group.parameter} : group.bits;
}

// A stage finishes the collectives that it has started. Ranks may start those of different groups
// in different orders, so all that were to be under way together must be in one stage.
std::vector<bool> forbidden_positions(const ir::Graph& graph, const Readers& readers) {
  std::vector<size_t> effects;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (graph.nodes[i].primitive->has_effect()) effects.push_back(i);
  }
  std::vector<bool> forbidden(graph.nodes.size() + 1);
  for (auto effect = effects.begin(); effect != effects.end(); ++effect) {
    const ir::Node& node = graph.nodes[*effect];
    if (node.primitive->kind != ir::Primitive::Kind::kAsync) continue;
    size_t finished = graph.nodes.size();
    for (ir::Ref ref = node.first_result; ref < node.end_result(); ++ref) {
      finished = std::min(finished, readers.first[ref]);
    }
    size_t end = *effect;
    for (auto later = effect + 1; later != effects.end() && *later < finished; ++later) {
      const std::optional<int64_t> group = group_of(graph, graph.nodes[*later]);
      if (!group || group != group_of(graph, node)) end = *later;
    }
    std::fill(forbidden.begin() + *effect + 1, forbidden.begin() + end + 1, true);
  }
  return forbidden;
}

class Divider {
 public:
  Divider(const ir::Graph& graph, const Readers& readers, size_t longest)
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
        begin = cheapest(begin + (longest_ + 1) / 2, begin + longest_);
        boundaries.push_back(begin);
      }
      boundaries.push_back(end);
      return;
    }
    divide(begin, repeat.start, boundaries);
    std::vector<size_t> within;
    if (repeat.period > longest_) {
      divide(repeat.start, repeat.start + repeat.period, within);
    } else {
      const size_t periods = periods_in_stage(repeat);
      repeat = {repeat.start, repeat.period * periods, repeat.count / periods};
      within = {repeat.start + repeat.period};
    }
    for (size_t i = 0; i < repeat.count; ++i) {
      for (size_t boundary : within) boundaries.push_back(boundary + i * repeat.period);
    }
    divide(boundaries.back(), end, boundaries);
  }

 private:
  // `count` equal stretches of `period` nodes each.
  struct Repeat {
    size_t nodes_spared() const { return count < 2 ? 0 : (count - 1) * period; }

    size_t start = 0;
    size_t period = 0;
    size_t count = 0;
  };

  // A period over small arrays takes less time than its launch.
  size_t periods_in_stage(const Repeat& repeat) const {
    int64_t excess = 0;
    for (const ir::Node& node : std::span(graph_.nodes).subspan(repeat.start, repeat.period)) {
      for (const ir::Geometry& result : node.primitive->results)
        excess += result.stored.bytes() - kBytesPerArray;
    }
    const size_t room = std::min(repeat.count / 3, 2 * longest_ / repeat.period);
    return excess > 0 ? 1 : std::clamp<size_t>(room, 1, kMostPeriods);
  }

  // The position from `first` to `last`, both included, at which a boundary `shift` nodes further
  // on would cost least.
  size_t cheapest(size_t first, size_t last, size_t shift = 0) const {
    const auto costs = costs_.begin() + shift;
    return std::min_element(costs + first, costs + last + 1) - costs;
  }

  // The distances at which runs of nodes recur, the most frequent first.
  std::vector<size_t> candidate_periods(size_t begin, size_t end) const {
    std::unordered_map<uint64_t, size_t> last_seen;
    std::map<size_t, int64_t> votes;
    for (size_t i = begin; i + kWindow <= end; ++i) {
      uint64_t window = 0;
      for (size_t j = i; j < i + kWindow; ++j) window = scramble(window ^ fingerprints_[j]);
      const auto [seen, is_new] = last_seen.try_emplace(window, i);
      if (!is_new) ++votes[i - std::exchange(seen->second, i)];
    }
    std::vector<size_t> periods;
    for (const auto& [period, count] : votes) periods.push_back(period);
    std::ranges::stable_sort(periods, std::greater(), [&](size_t period) { return votes[period]; });
    periods.resize(std::min(periods.size(), kMostCandidates));
    return periods;
  }

  // The repeat that spares most compiling. For each period, it looks for runs of nodes that equal
  // those one period on. The nodes that a run has left over give the freedom to start it wherever
  // its boundaries are cheapest.
  Repeat best_repeat(size_t begin, size_t end) const {
    Repeat best;
    for (size_t period : candidate_periods(begin, end)) {
      // A very short loop is worth neither a launch nor a trip through memory for each period.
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

  const ir::Graph& graph_;
  std::vector<uint64_t> fingerprints_;
  std::vector<int64_t> costs_;
  size_t longest_;
  size_t shortest_;
};

}  // namespace

std::vector<size_t> choose_boundaries(const ir::Graph& graph, size_t longest, size_t wanted) {
  const Readers readers(graph);
  std::vector<size_t> boundaries;
  const Divider divider(graph, readers, longest);
  size_t begin = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (graph.nodes[i].primitive->kind != ir::Primitive::Kind::kStandalone) continue;
    divider.divide(begin, i, boundaries);
    begin = i + 1;
    boundaries.push_back(begin);
  }
  if (begin == 0 && graph.nodes.size() <= 2 * longest) {
    divider.divide(0, wanted, boundaries);
    begin = wanted;
  }
  divider.divide(begin, graph.nodes.size(), boundaries);
  const std::vector<bool> forbidden = forbidden_positions(graph, readers);
  for (size_t& boundary : boundaries) {
    while (forbidden[boundary]) ++boundary;
  }
  boundaries.erase(std::ranges::unique(boundaries).begin(), boundaries.end());
  return boundaries;
}

}  // namespace torch_pjrt::compile
