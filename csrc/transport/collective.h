// What a collective does, in terms of one input array and one output array on each rank.
#pragma once

#include <span>
#include <stdexcept>
#include <string>

#include "base/cache_key.h"
#include "base/type.h"

namespace torch_pjrt::transport {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Kind : uint8_t {
  kBarrier,
  kAllReduce,  // In place.
  kReduce,     // In place on the root.
  kBroadcast,
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
};

enum class Reduction : uint8_t { kNone, kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor };

const char* name_of(Kind kind);
const char* name_of(Reduction reduction);

// The last rank also takes what is left over.
Dims even_shares(int64_t count, int64_t ranks);

struct Collective {
  Kind kind = Kind::kBarrier;
  DType dtype = DType::kU8;
  Reduction reduction = Reduction::kNone;
  int64_t root = -1;
  // Elements: one count for a reduce or a broadcast, else the share of each rank.
  Dims counts;
  // For all-to-all, whose `counts` are those sent.
  Dims received_counts;
  // Whether the ranks only check that they all make this call, and leave the data to the plugin.
  bool is_announcement = false;

  bool is_in_place(int64_t rank) const {
    return kind == Kind::kAllReduce || (kind == Kind::kReduce && rank == root);
  }

  void append_to(CacheKey& words) const;
  static Collective from(std::span<const int64_t> words);
};

}  // namespace torch_pjrt::transport
