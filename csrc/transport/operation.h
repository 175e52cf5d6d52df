// One collective in flight on one rank. It first sends each peer a header that says what it is,
// and checks theirs; its data follows the header at once, straight to the ranks that need it.
#pragma once

#include <deque>

#include "transport/collective.h"
#include "transport/link.h"

namespace torch_pjrt::transport {

class Operation {
 public:
  // `members` are the group's ranks as the user numbers them, and must outlive the operation.
  Operation(const Collective& collective, int64_t rank, const Dims& members, int64_t number,
            const std::byte* input, std::byte* output);

  // Moves what can be moved now, and says whether anything was. Throws if a peer disagrees.
  bool advance(const Links& links);
  bool is_complete() const { return phases_.empty(); }
  int64_t number() const { return header_.number; }

  // Such as "all_reduce #3".
  std::string title() const;
  // The peers that have not started this collective, and all those that it is waiting for.
  Dims absent() const;
  Dims needed(const Links& links) const;

 private:
  struct alignas(kUnit) Header {
    int64_t number;
    Kind kind;
    DType dtype;
    Reduction reduction;
    bool is_announcement;
    int64_t root;
    int64_t elements;
    uint64_t shares_hash;
    // For all-to-all: what the sender has for the receiver, and what it expects in return.
    int64_t offered;
    int64_t expected;
    // And a hash of all its counts, such that the ranks' add up to zero if every pair agrees.
    uint64_t balance;
  };
  struct Peer {
    bool header_sent = false;
    bool header_received = false;
  };
  // The spans shrink as their bytes move. This rank's own entries are copied, or reduced, locally.
  struct Phase {
    std::vector<std::span<const std::byte>> outgoing;
    std::vector<std::span<std::byte>> incoming;
    // If not empty, all that comes in is reduced to here instead.
    std::span<std::byte> reduced;
  };

  void plan(const std::byte* input, std::byte* output);
  Header header_for(int64_t peer) const;
  bool greet(int64_t peer, Link& link);
  void check(int64_t peer, const Header& theirs) const;
  std::string describe(const Header& header) const;
  bool reduce_arrived(Phase& phase, const Links& links) const;

  Collective collective_;
  int64_t rank_;
  const Dims& members_;
  Header header_;
  uint64_t balance_ = 0;
  std::vector<Peer> peers_;
  std::deque<Phase> phases_;
};

}  // namespace torch_pjrt::transport
