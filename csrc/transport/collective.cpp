#include "transport/collective.h"

#include <array>

namespace torch_pjrt::transport {

const char* name_of(Kind kind) {
  static constexpr std::array kNames = {"barrier",   "all_reduce",     "reduce",
                                        "broadcast", "all_gather",     "gather",
                                        "scatter",   "reduce_scatter", "all_to_all"};
  return kNames.at(static_cast<size_t>(kind));
}

const char* name_of(Reduction reduction) {
  static constexpr std::array kNames = {"",    "SUM",  "AVG", "PRODUCT", "MIN",
                                        "MAX", "BAND", "BOR", "BXOR"};
  return kNames.at(static_cast<size_t>(reduction));
}

Dims even_shares(int64_t count, int64_t ranks) {
  Dims shares(ranks, count / ranks);
  shares.back() += count % ranks;
  return shares;
}

void Collective::append_to(CacheKey& words) const {
  words.insert(words.end(), {static_cast<int64_t>(kind), static_cast<int64_t>(dtype),
                             static_cast<int64_t>(reduction), root});
  append_list(words, counts);
  append_list(words, received_counts);
}

Collective Collective::from(std::span<const int64_t> words) {
  const auto counts = words.subspan(5, words[4]);
  const auto received = words.subspan(6 + counts.size());
  return {static_cast<Kind>(words[0]),      static_cast<DType>(words[1]),
          static_cast<Reduction>(words[2]), words[3],
          {counts.begin(), counts.end()},   {received.begin(), received.end()}};
}

}  // namespace torch_pjrt::transport
