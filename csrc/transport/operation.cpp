#include "transport/operation.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/text.h"
#include "transport/reduction.h"

namespace torch_pjrt::transport {
namespace {

constexpr Lane kLane = Lane::kCollectives;
// Up to this size an all-reduce sends everything to everyone, which takes one round, not two.
constexpr int64_t kOneRoundBytes = 16 << 10;

int64_t sum_of(const Dims& counts) { return std::reduce(counts.begin(), counts.end()); }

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

Dims even_shares(int64_t count, int64_t ranks) {
  Dims shares(ranks, count / ranks);
  shares.back() += count % ranks;
  return shares;
}

}  // namespace

Operation::Operation(const Collective& collective, int64_t rank, const Dims& members,
                     int64_t number, const std::byte* input, std::byte* output)
    : collective_(collective),
      rank_(rank),
      members_(members),
      header_{number,
              collective.kind,
              collective.dtype,
              collective.reduction,
              collective.is_announcement,
              collective.root},
      peers_(members.size()) {
  if (collective.kind != Kind::kAllToAll) {
    header_.elements = sum_of(collective.counts);
    header_.shares_hash = CacheKeyHash()(collective.counts);
  }
  for (int64_t peer = 0; peer < std::ssize(collective.received_counts); ++peer) {
    header_.balance += CacheKeyHash()({rank, peer, collective.counts[peer]}) -
                       CacheKeyHash()({peer, rank, collective.received_counts[peer]});
  }
  balance_ = header_.balance;
  peers_[rank] = {true, true};
  plan(input, output);
}

void Operation::plan(const std::byte* input, std::byte* output) {
  const auto& [kind, dtype, reduction, root, counts, received_counts, is_announcement] =
      collective_;
  const auto ranks = std::ssize(members_);
  const auto bytes = [&](int64_t count) { return static_cast<size_t>(count * size_of(dtype)); };
  const bool is_root = rank_ == root;
  Phase& phase = phases_.emplace_back(
      Phase{decltype(Phase::outgoing)(ranks), decltype(Phase::incoming)(ranks)});
  switch (is_announcement ? Kind::kBarrier : kind) {
    case Kind::kBarrier:
      break;
    case Kind::kAllReduce:
      if (ranks <= 2 || counts[0] * size_of(dtype) <= kOneRoundBytes) {
        phase.outgoing.assign(ranks, {input, bytes(counts[0])});
        phase.reduced = {output, bytes(counts[0])};
      } else {
        Phase spread{.incoming = split(output, even_shares(counts[0], ranks), dtype)};
        spread.outgoing.assign(ranks, spread.incoming[rank_]);
        phase.outgoing = split(input, even_shares(counts[0], ranks), dtype);
        phase.reduced = spread.incoming[rank_];
        phases_.push_back(std::move(spread));
      }
      break;
    case Kind::kReduce:
      phase.outgoing[root] = {input, bytes(counts[0])};
      if (is_root) phase.reduced = {output, bytes(counts[0])};
      break;
    case Kind::kBroadcast:
      if (is_root) phase.outgoing.assign(ranks, {input, bytes(counts[0])});
      if (!is_root) phase.incoming[root] = {output, bytes(counts[0])};
      break;
    case Kind::kAllGather:
      phase.outgoing.assign(ranks, {input, bytes(counts[rank_])});
      phase.incoming = split(output, counts, dtype);
      break;
    case Kind::kGather:
      phase.outgoing[root] = {input, bytes(counts[rank_])};
      if (is_root) phase.incoming = split(output, counts, dtype);
      break;
    case Kind::kScatter:
      if (is_root) phase.outgoing = split(input, counts, dtype);
      phase.incoming[root] = {output, bytes(counts[rank_])};
      break;
    case Kind::kReduceScatter:
      phase.outgoing = split(input, counts, dtype);
      phase.reduced = {output, bytes(counts[rank_])};
      break;
    case Kind::kAllToAll:
      phase.outgoing = split(input, counts, dtype);
      phase.incoming = split(output, received_counts, dtype);
      break;
  }
}

bool Operation::advance(const Links& links) {
  Phase& phase = phases_.front();
  bool moved = false;
  size_t most_sent = 0;
  for (int64_t peer = 0; peer < std::ssize(links); ++peer) {
    if (peer == rank_) continue;
    Link& link = *links[peer];
    moved |= greet(peer, link);
    const size_t sent = peers_[peer].header_sent ? link.write(kLane, phase.outgoing[peer]) : 0;
    const size_t got = peers_[peer].header_received ? link.read(kLane, phase.incoming[peer]) : 0;
    phase.outgoing[peer] = phase.outgoing[peer].subspan(sent);
    phase.incoming[peer] = phase.incoming[peer].subspan(got);
    moved |= sent + got != 0;
    most_sent = std::max(most_sent, sent);
  }
  moved |= reduce_arrived(phase, links);
  // This rank's own share is copied while sending has it in the cache, or when nothing else moves.
  if (std::span<std::byte>& own = phase.incoming[rank_]; !own.empty()) {
    const size_t count = std::min(own.size(), moved ? most_sent : size_t{16} << 10);
    if (own.data() != phase.outgoing[rank_].data()) {
      std::memcpy(own.data(), phase.outgoing[rank_].data(), count);
    }
    own = own.subspan(count);
    phase.outgoing[rank_] = phase.outgoing[rank_].subspan(count);
    moved = true;
  }
  if (!phase.reduced.empty() || !phase.incoming[rank_].empty() || !needed(links).empty()) {
    return moved;
  }
  phases_.pop_front();
  return true;
}

bool Operation::reduce_arrived(Phase& phase, const Links& links) const {
  size_t count = phase.reduced.size();
  std::vector<const std::byte*> sources;
  for (int64_t peer = 0; count != 0 && peer < std::ssize(links); ++peer) {
    if (peer == rank_) {
      sources.push_back(phase.outgoing[rank_].data());
      continue;
    }
    const auto ready = links[peer]->arrived(kLane);
    sources.push_back(ready.data());
    count = peers_[peer].header_received ? std::min(count, ready.size()) : 0;
    // In one round, a byte must have gone to every peer before it is overwritten.
    if (collective_.kind == Kind::kAllReduce && phases_.size() == 1) {
      count = std::min(count, phase.reduced.size() - phase.outgoing[peer].size());
    }
  }
  if (count == 0) return false;
  reduce(collective_.reduction, collective_.dtype, sources, phase.reduced.first(count));
  for (const auto& link : links) {
    if (link) link->consume(kLane, count);
  }
  phase.reduced = phase.reduced.subspan(count);
  phase.outgoing[rank_] = phase.outgoing[rank_].subspan(count);
  return true;
}

Operation::Header Operation::header_for(int64_t peer) const {
  Header header = header_;
  if (collective_.kind == Kind::kAllToAll) {
    header.offered = collective_.counts[peer];
    header.expected = collective_.received_counts[peer];
  }
  return header;
}

bool Operation::greet(int64_t peer, Link& link) {
  Peer& state = peers_[peer];
  bool moved = false;
  if (!state.header_sent) {
    const Header ours = header_for(peer);
    moved = state.header_sent = link.write(kLane, std::as_bytes(std::span(&ours, 1))) != 0;
  }
  Header theirs{};
  if (!state.header_received &&
      link.read(kLane, std::as_writable_bytes(std::span(&theirs, 1))) != 0) {
    check(peer, theirs);
    balance_ += theirs.balance;
    moved = state.header_received = true;
  }
  return moved;
}

void Operation::check(int64_t peer, const Header& theirs) const {
  const Header ours = header_for(peer);
  const bool alike = ours.number == theirs.number && ours.kind == theirs.kind &&
                     ours.dtype == theirs.dtype && ours.reduction == theirs.reduction &&
                     ours.root == theirs.root && ours.elements == theirs.elements &&
                     ours.offered == theirs.expected && ours.expected == theirs.offered;
  if (alike && ours.is_announcement != theirs.is_announcement) {
    throw Error(str_cat("ranks disagree on collective #", ours.number, ": of ranks ",
                        members_[rank_], " and ", members_[peer],
                        ", one gave xla tensors and the other CPU tensors"));
  }
  if (alike && ours.shares_hash == theirs.shares_hash) return;
  throw Error(
      str_cat("ranks disagree on collective #", ours.number, ": rank ", members_[rank_], " called ",
              describe(ours), ", but rank ", members_[peer], " called ", describe(theirs),
              alike ? str_cat(", not shared out as [", join(collective_.counts), "]") : ""));
}

std::string Operation::describe(const Header& header) const {
  std::string text = name_of(header.kind);
  if (header.reduction != Reduction::kNone) text += str_cat('(', name_of(header.reduction), ')');
  if (header.kind == Kind::kAllToAll) {
    text += str_cat(" sending ", header.offered, " and expecting ", header.expected, ' ',
                    name_of(header.dtype), " elements");
  } else if (header.kind != Kind::kBarrier) {
    text += str_cat(" of ", header.elements, ' ', name_of(header.dtype), " elements");
  }
  return header.root < 0 ? text : str_cat(text, " with root ", members_.at(header.root));
}

std::string Operation::title() const {
  return str_cat(name_of(header_.kind), " #", header_.number);
}

Dims Operation::absent() const {
  Dims ranks = range(0, std::ssize(peers_));
  std::erase_if(ranks, [&](int64_t peer) { return peers_[peer].header_received; });
  return ranks;
}

Dims Operation::needed(const Links& links) const {
  const Phase& phase = phases_.front();
  Dims ranks;
  for (int64_t peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer == rank_) continue;
    const bool greeted = peers_[peer].header_sent && peers_[peer].header_received;
    const bool holds_up_reduction = !phase.reduced.empty() && links[peer]->arrived(kLane).empty();
    // Two others disagree, and will abort the group with the details.
    const bool doomed = balance_ != 0 && absent().empty();
    if (!greeted || doomed || holds_up_reduction || !phase.outgoing[peer].empty() ||
        !phase.incoming[peer].empty()) {
      ranks.push_back(peer);
    }
  }
  return ranks;
}

}  // namespace torch_pjrt::transport
