// One collective in flight on one rank, as a list of steps.
#pragma once

#include "transport/exchange.h"

namespace torch_pjrt::transport {

class Operation {
 public:
  using Planner = void (*)(Operation&);
  // `peers` must outlive the operation. If they are on several hosts, `plan` writes the steps.
  Operation(Call call, Peers& peers, const std::byte* input, std::byte* output, Planner plan);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;

  // Moves what can be moved now, and says whether anything was. Throws if a peer disagrees.
  bool advance();
  bool is_complete() const { return steps_.empty(); }
  const Call& call() const { return call_; }

  // The neighbours that have not started this collective, and all peers that it is waiting for.
  Dims absent() const;
  Dims needed() const { return steps_.front()->needed(); }

 private:
  friend class TwoLevelPlan;

  void plan_for_one_host();
  // For a collective whose bytes go straight from the rank that has them to those that need them.
  Traffic direct_traffic() const;
  void add_exchange(const Traffic& traffic);

  Call call_;
  Peers& peers_;
  const std::byte* input_;
  std::byte* output_;
  Greeting greeting_;
  // The sum of the balances of the other hosts' ranks.
  uint64_t remote_balance_ = 0;
  std::vector<Scratch> scratch_;
  Steps steps_;
};

// Consecutive pieces of `data`, of `counts` elements each.
template <typename Byte>
std::vector<std::span<Byte>> split(Byte* data, const Dims& counts, DType dtype) {
  std::vector<std::span<Byte>> pieces;
  for (int64_t count : counts) {
    pieces.emplace_back(data, count * size_of(dtype));
    data += pieces.back().size();
  }
  return pieces;
}

}  // namespace torch_pjrt::transport
