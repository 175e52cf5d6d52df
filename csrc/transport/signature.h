// What a rank says about a collective before its data, so that a disagreement is an error and not
// a hang or a wrong answer.
#pragma once

#include "transport/collective.h"
#include "transport/link.h"

namespace torch_pjrt::transport {

struct alignas(kUnit) Signature {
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

// One rank's call of a collective.
struct Call {
  // `members` are the group's ranks as the user numbers them, and must outlive the call.
  Call(const Collective& collective, int64_t number, int64_t rank, const Dims& members);

  Signature signature_for(int64_t peer) const;
  // Throws if the two disagree.
  void check(const Signature& ours, int64_t peer, const Signature& theirs) const;
  // Such as "all_reduce #3".
  std::string title() const;

  Collective collective;
  int64_t rank;
  const Dims& members;
  // It offers and expects nothing.
  Signature signature;
};

}  // namespace torch_pjrt::transport
