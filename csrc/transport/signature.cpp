#include "transport/signature.h"

#include <numeric>

#include "base/text.h"

namespace torch_pjrt::transport {
namespace {

std::string describe(const Signature& call, const Dims& members) {
  std::string text = name_of(call.kind);
  if (call.reduction != Reduction::kNone) text += str_cat('(', name_of(call.reduction), ')');
  if (call.kind == Kind::kAllToAll) {
    text += str_cat(" sending ", call.offered, " and expecting ", call.expected, ' ',
                    name_of(call.dtype), " elements");
  } else if (call.kind != Kind::kBarrier) {
    text += str_cat(" of ", call.elements, ' ', name_of(call.dtype), " elements");
  }
  return call.root < 0 ? text : str_cat(text, " with root ", members.at(call.root));
}

}  // namespace

Call::Call(const Collective& collective, int64_t number, int64_t rank, const Dims& members)
    : collective(collective), rank(rank), members(members), signature{number,
                                                                      collective.kind,
                                                                      collective.dtype,
                                                                      collective.reduction,
                                                                      collective.is_announcement,
                                                                      collective.root} {
  if (collective.kind != Kind::kAllToAll) {
    signature.elements = std::reduce(collective.counts.begin(), collective.counts.end());
    signature.shares_hash = CacheKeyHash()(collective.counts);
  }
  for (int64_t peer = 0; peer < std::ssize(collective.received_counts); ++peer) {
    signature.balance += CacheKeyHash()({rank, peer, collective.counts[peer]}) -
                         CacheKeyHash()({peer, rank, collective.received_counts[peer]});
  }
}

Signature Call::signature_for(int64_t peer) const {
  Signature ours = signature;
  if (collective.kind == Kind::kAllToAll) {
    ours.offered = collective.counts[peer];
    ours.expected = collective.received_counts[peer];
  }
  return ours;
}

void Call::check(const Signature& ours, int64_t peer, const Signature& theirs) const {
  const bool alike = ours.number == theirs.number && ours.kind == theirs.kind &&
                     ours.dtype == theirs.dtype && ours.reduction == theirs.reduction &&
                     ours.root == theirs.root && ours.elements == theirs.elements &&
                     ours.offered == theirs.expected && ours.expected == theirs.offered;
  if (alike && ours.is_announcement != theirs.is_announcement) {
    throw Error(str_cat("ranks disagree on collective #", ours.number, ": of ranks ", members[rank],
                        " and ", members[peer],
                        ", one gave xla tensors and the other CPU tensors"));
  }
  if (alike && ours.shares_hash == theirs.shares_hash) return;
  throw Error(str_cat("ranks disagree on collective #", ours.number, ": rank ", members[rank],
                      " called ", describe(ours, members), ", but rank ", members[peer], " called ",
                      describe(theirs, members),
                      alike ? str_cat(", not shared out as [", join(collective.counts), "]") : ""));
}

std::string Call::title() const {
  return str_cat(name_of(collective.kind), " #", signature.number);
}

}  // namespace torch_pjrt::transport
