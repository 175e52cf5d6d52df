#include "transport/exchange.h"

#include <algorithm>
#include <cstring>

#include "transport/reduction.h"

namespace torch_pjrt::transport {

bool Greeting::advance(int64_t peer, Link& link) {
  State& state = states_[peer];
  if (state.is_sent && state.is_received) return false;
  const Signature ours = call_.signature_for(peer);
  bool moved = false;
  if (!state.is_sent)
    moved = state.is_sent = link.write(Lane::kCollectives, std::as_bytes(std::span(&ours, 1))) != 0;
  Signature theirs{};
  if (!state.is_received &&
      link.read(Lane::kCollectives, std::as_writable_bytes(std::span(&theirs, 1))) != 0) {
    call_.check(ours, peer, theirs);
    balance_ += theirs.balance;
    moved = state.is_received = true;
  }
  return moved;
}

Exchange::Exchange(const Peers& peers, Greeting& greeting, const Traffic& traffic)
    : rank_(peers.rank),
      greeting_(greeting),
      own_(traffic.outgoing[rank_]),
      own_place_(traffic.incoming[rank_]),
      reduced_(traffic.reduced),
      reduction_(traffic.reduction),
      dtype_(traffic.dtype) {
  if (own_place_.data() == own_.data()) own_place_ = {};
  for (int64_t peer : peers.neighbours()) {
    if (peer == rank_) continue;
    Link& link = *peers.links[peer];
    const std::span<std::byte> place = traffic.incoming[peer];
    neighbours_.push_back({peer, &link, Outflow(link, traffic.outgoing[peer]),
                           Inflow(link, reduced_.empty() ? place.size() : reduced_.size()), place,
                           traffic.outgoing[peer].data() == reduced_.data()});
  }
}

bool Exchange::advance() {
  constexpr size_t kIdleCopy = size_t{32} << 10;
  bool moved = false;
  size_t most_sent = 0;
  for (Neighbour& each : neighbours_) {
    moved |= greeting_.advance(each.rank, *each.link);
    const size_t sent = greeting_.has_sent(each.rank) ? each.outflow.advance() : 0;
    const bool reads = greeting_.has_received(each.rank) && !each.place.empty();
    const size_t got = reads ? each.inflow.read(each.place) : 0;
    each.place = each.place.subspan(got);
    moved |= sent + got != 0;
    most_sent = std::max(most_sent, sent);
  }
  moved |= reduce_arrived();
  // This rank's own share is copied while sending has it in the cache, or when nothing else moves.
  if (!own_place_.empty()) {
    const size_t count = std::min(own_place_.size(), moved ? most_sent : kIdleCopy);
    std::memcpy(own_place_.data(), own_.data(), count);
    own_place_ = own_place_.subspan(count);
    own_ = own_.subspan(count);
    moved = true;
  }
  return moved;
}

bool Exchange::reduce_arrived() {
  if (reduced_.empty()) return false;
  size_t count = reduced_.size();
  std::vector<const std::byte*> sources;
  // One neighbour's bytes can wait where the result will be, which spares a trip through memory.
  std::byte* room = reduced_.data() != own_.data() ? reduced_.data() : nullptr;
  for (Neighbour& each : neighbours_) {
    const auto ready =
        greeting_.has_received(each.rank) ? each.inflow.peek(room) : std::span<const std::byte>();
    room = nullptr;
    sources.push_back(ready.data());
    each.holds_up_reduction = ready.empty();
    count = std::min(count, ready.size());
    if (each.is_sent_in_place) count = std::min(count, reduced_.size() - each.outflow.bytes_left());
  }
  if (count == 0) return false;
  const auto is_lower = [&](const Neighbour& each) { return each.rank < rank_; };
  sources.insert(sources.begin() + std::ranges::count_if(neighbours_, is_lower), own_.data());
  reduce(reduction_, dtype_, sources, reduced_.first(count));
  for (Neighbour& each : neighbours_) each.inflow.consume(count);
  reduced_ = reduced_.subspan(count);
  own_ = own_.subspan(count);
  return true;
}

bool Exchange::is_needed(const Neighbour& each) const {
  return !greeting_.has_sent(each.rank) || !greeting_.has_received(each.rank) ||
         each.outflow.bytes_left() != 0 || !each.place.empty() ||
         (!reduced_.empty() && each.holds_up_reduction);
}

bool Exchange::is_complete() const {
  return reduced_.empty() && own_place_.empty() &&
         std::ranges::none_of(neighbours_, [&](const Neighbour& each) { return is_needed(each); });
}

Dims Exchange::needed() const {
  Dims ranks;
  for (const Neighbour& each : neighbours_) {
    if (is_needed(each)) ranks.push_back(each.rank);
  }
  return ranks;
}

}  // namespace torch_pjrt::transport
