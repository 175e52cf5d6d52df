// The part of a collective that moves bytes between the ranks of one host.
#pragma once

#include "transport/flow.h"
#include "transport/peers.h"
#include "transport/signature.h"
#include "transport/step.h"

namespace torch_pjrt::transport {

// The neighbours' signatures, which precede a collective's first bytes on each link.
class Greeting {
 public:
  Greeting(const Call& call, size_t ranks) : call_(call), states_(ranks) {}

  bool advance(int64_t peer, Link& link);
  bool has_sent(int64_t peer) const { return states_[peer].is_sent; }
  bool has_received(int64_t peer) const { return states_[peer].is_received; }
  // The sum over this rank and those heard from.
  uint64_t balance() const { return balance_; }

 private:
  struct State {
    bool is_sent = false;
    bool is_received = false;
  };

  const Call& call_;
  std::vector<State> states_;
  uint64_t balance_ = call_.signature.balance;
};

// What goes to and comes from each rank of the group. This rank's own entries are copied, or
// reduced, locally.
struct Traffic {
  explicit Traffic(size_t ranks) : outgoing(ranks), incoming(ranks) {}

  std::vector<std::span<const std::byte>> outgoing;
  std::vector<std::span<std::byte>> incoming;
  // If not empty, every neighbour sends as many bytes, and they are reduced to here.
  std::span<std::byte> reduced;
  Reduction reduction = Reduction::kNone;
  DType dtype = DType::kU8;
};

class Exchange final : public Step {
 public:
  // It leaves out the traffic with other hosts.
  Exchange(const Peers& peers, Greeting& greeting, const Traffic& traffic);

  bool advance() override;
  bool is_complete() const override;
  Dims needed() const override;

 private:
  struct Neighbour {
    int64_t rank;
    Link* link;
    Outflow outflow;
    Inflow inflow;
    std::span<std::byte> place;
    // Whether what goes to it is overwritten by the reduction.
    bool is_sent_in_place;
    bool holds_up_reduction = true;
  };

  bool reduce_arrived();
  bool is_needed(const Neighbour& neighbour) const;

  int64_t rank_;
  Greeting& greeting_;
  std::vector<Neighbour> neighbours_;
  // These shrink as their bytes move.
  std::span<const std::byte> own_;
  std::span<std::byte> own_place_;
  std::span<std::byte> reduced_;
  Reduction reduction_;
  DType dtype_;
};

}  // namespace torch_pjrt::transport
