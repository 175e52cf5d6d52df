#include "transport/operation.h"

#include <algorithm>

namespace torch_pjrt::transport {
namespace {

// Up to this size an all-reduce sends everything to everyone, which takes one round, not two.
constexpr size_t kOneRoundBytes = 16 << 10;
// A large all-reduce goes a part at a time, so that the second round finds the sums in the cache.
constexpr int64_t kLargestShareBytes = 1 << 20;

// Never completes if two other ranks disagree on an all-to-all. They abort the group with the
// details.
class BalanceCheck final : public Step {
 public:
  BalanceCheck(const Call& call, std::function<uint64_t()> total)
      : call_(call), total_(std::move(total)) {}

  bool advance() override { return false; }
  bool is_complete() const override { return total_() == 0; }
  Dims needed() const override { return other_axes(std::ssize(call_.members), {call_.rank}); }

 private:
  const Call& call_;
  std::function<uint64_t()> total_;
};

}  // namespace

Operation::Operation(Call call, Peers& peers, const std::byte* input, std::byte* output,
                     Planner plan)
    : call_(std::move(call)),
      peers_(peers),
      input_(input),
      output_(output),
      greeting_(call_, call_.members.size()) {
  if (peers.hosts.count() == 1) {
    plan_for_one_host();
  } else {
    plan(*this);
  }
  if (call_.collective.kind == Kind::kAllToAll) {
    steps_.push_back(std::make_unique<BalanceCheck>(
        call_, [this] { return greeting_.balance() + remote_balance_; }));
  }
}

void Operation::add_exchange(const Traffic& traffic) {
  steps_.push_back(std::make_unique<Exchange>(peers_, greeting_, traffic));
}

void Operation::plan_for_one_host() {
  const Collective& collective = call_.collective;
  const size_t ranks = call_.members.size();
  Traffic traffic = direct_traffic();
  const size_t bytes = traffic.reduced.size();
  // Two ranks move as many bytes in one round, but cannot overwrite what they have lent.
  if (collective.kind != Kind::kAllReduce || bytes <= kOneRoundBytes || ranks == 1 ||
      (ranks == 2 && !is_lent(*peers_.links[1 - call_.rank], bytes)))
    return add_exchange(traffic);
  const int64_t element = size_of(collective.dtype);
  const int64_t longest = kLargestShareBytes / element * std::ssize(call_.members);
  for (int64_t start = 0; start < collective.counts[0]; start += longest) {
    const Dims shares =
        even_shares(std::min(longest, collective.counts[0] - start), std::ssize(call_.members));
    Traffic spread(ranks);
    spread.incoming = split(output_ + start * element, shares, collective.dtype);
    spread.outgoing.assign(ranks, spread.incoming[call_.rank]);
    traffic.outgoing = split(input_ + start * element, shares, collective.dtype);
    traffic.reduced = spread.incoming[call_.rank];
    add_exchange(traffic);
    add_exchange(spread);
  }
}

Traffic Operation::direct_traffic() const {
  const auto& [kind, dtype, reduction, root, counts, received_counts, is_announcement] =
      call_.collective;
  const size_t ranks = call_.members.size();
  const int64_t rank = call_.rank;
  const auto bytes = [&](int64_t count) { return static_cast<size_t>(count * size_of(dtype)); };
  const bool is_root = rank == root;
  Traffic traffic(ranks);
  traffic.reduction = reduction;
  traffic.dtype = dtype;
  switch (is_announcement ? Kind::kBarrier : kind) {
    case Kind::kBarrier:
      break;
    case Kind::kAllReduce:
      traffic.outgoing.assign(ranks, {input_, bytes(counts[0])});
      traffic.reduced = {output_, bytes(counts[0])};
      break;
    case Kind::kReduce:
      traffic.outgoing[root] = {input_, bytes(counts[0])};
      if (is_root) traffic.reduced = {output_, bytes(counts[0])};
      break;
    case Kind::kBroadcast:
      if (is_root) traffic.outgoing.assign(ranks, {input_, bytes(counts[0])});
      if (!is_root) traffic.incoming[root] = {output_, bytes(counts[0])};
      break;
    case Kind::kAllGather:
      traffic.outgoing.assign(ranks, {input_, bytes(counts[rank])});
      traffic.incoming = split(output_, counts, dtype);
      break;
    case Kind::kGather:
      traffic.outgoing[root] = {input_, bytes(counts[rank])};
      if (is_root) traffic.incoming = split(output_, counts, dtype);
      break;
    case Kind::kScatter:
      if (is_root) traffic.outgoing = split(input_, counts, dtype);
      traffic.incoming[root] = {output_, bytes(counts[rank])};
      break;
    case Kind::kReduceScatter:
      traffic.outgoing = split(input_, counts, dtype);
      traffic.reduced = {output_, bytes(counts[rank])};
      break;
    case Kind::kAllToAll:
      traffic.outgoing = split(input_, counts, dtype);
      traffic.incoming = split(output_, received_counts, dtype);
      break;
  }
  return traffic;
}

bool Operation::advance() {
  bool moved = false;
  while (!steps_.empty()) {
    moved |= steps_.front()->advance();
    if (!steps_.front()->is_complete()) break;
    steps_.pop_front();
    moved = true;
  }
  return moved;
}

Dims Operation::absent() const {
  Dims ranks = peers_.neighbours();
  std::erase_if(ranks,
                [&](int64_t peer) { return peer == call_.rank || greeting_.has_received(peer); });
  return ranks;
}

}  // namespace torch_pjrt::transport
