#include "transport/two_level_plan.h"

#include <algorithm>
#include <limits>

#include "base/text.h"

namespace torch_pjrt::transport {
namespace {

// No user's tag is as low.
constexpr int64_t kCollectiveTag = std::numeric_limits<int64_t>::min();

// A job on the leader's courier.
class Errand final : public Step {
 public:
  Errand(const Peers& peers, Courier::Job job) : peers_(peers), job_(std::move(job)) {}

  bool advance() override {
    const bool starts = static_cast<bool>(job_);
    if (starts) peers_.courier->start(std::exchange(job_, nullptr));
    is_complete_ = peers_.courier->has_finished();
    return starts;
  }

  bool is_complete() const override { return is_complete_; }

  Dims needed() const override { return peers_.partners(); }

 private:
  const Peers& peers_;
  Courier::Job job_;
  bool is_complete_ = false;
};

// Sends the traffic with other hosts' ranks as messages, and waits for theirs.
class Mailing final : public Step {
 public:
  Mailing(const Call& call, Peers& peers, Traffic traffic)
      : call_(call), peers_(peers), traffic_(std::move(traffic)) {}

  bool advance() override {
    const bool posts = !std::exchange(is_posted_, true);
    if (posts) post();
    return std::erase_if(senders_, [&](int64_t peer) { return collect(peer); }) != 0 || posts;
  }

  bool is_complete() const override { return is_posted_ && senders_.empty(); }
  Dims needed() const override { return senders_; }

 private:
  void post() {
    const DType dtype = call_.collective.dtype;
    // An all-to-all's counts have not been compared yet, so even an empty share is sent.
    const bool is_checked = call_.collective.kind != Kind::kAllToAll;
    for (int64_t peer = 0; peer < std::ssize(call_.members); ++peer) {
      if (!peers_.is_remote(peer)) continue;
      if (!is_checked || !traffic_.incoming[peer].empty()) senders_.push_back(peer);
      const std::span<const std::byte> bytes = traffic_.outgoing[peer];
      if (is_checked && bytes.empty()) continue;
      Message message({kCollectiveTag, dtype, std::ssize(bytes) / size_of(dtype)});
      std::ranges::copy(bytes, message.data.get());
      peers_.messenger->send(peer, std::move(message));
    }
  }

  bool collect(int64_t peer) {
    const std::optional<Message> message = peers_.mailboxes[peer].take_oldest(kCollectiveTag);
    if (!message) return false;
    const std::span<std::byte> place = traffic_.incoming[peer];
    const Envelope& sent = message->envelope;
    if (sent.bytes() != place.size()) {
      throw Error(str_cat("ranks disagree on ", call_.title(), ": rank ", call_.members[peer],
                          " is sending ", sent.count, ' ', name_of(sent.dtype),
                          " elements, but rank ", call_.members[call_.rank], " is expecting ",
                          std::ssize(place) / size_of(sent.dtype)));
    }
    std::copy_n(message->data.get(), place.size(), place.begin());
    return true;
  }

  const Call& call_;
  Peers& peers_;
  Traffic traffic_;
  bool is_posted_ = false;
  Dims senders_;
};

// Each rank's share belongs to its host. Neighbours' shares that touch are joined.
Pieces pieces_of(const Dims& shares, const Hosts& hosts) {
  Pieces pieces;
  int64_t start = 0;
  for (size_t rank = 0; rank < shares.size(); start += shares[rank++]) {
    if (shares[rank] == 0) continue;
    const int64_t host = hosts.host_of[rank];
    if (pieces.empty() || pieces.back().host != host) pieces.push_back({host, start, 0});
    pieces.back().count += shares[rank];
  }
  return pieces;
}

}  // namespace

TwoLevelPlan::TwoLevelPlan(Operation& operation)
    : operation_(operation),
      collective_(operation.call_.collective),
      peers_(operation.peers_),
      ranks_(operation.call_.members.size()),
      elements_(operation.call_.signature.elements),
      leader_(peers_.neighbours()[0]),
      is_leader_(leader_ == peers_.rank) {}

void TwoLevelPlan::write() {
  switch (collective_.is_announcement ? Kind::kBarrier : collective_.kind) {
    case Kind::kAllReduce:
    case Kind::kReduce:
    case Kind::kReduceScatter:
      return plan_reduction();
    case Kind::kAllGather:
      return plan_all_gather();
    case Kind::kBroadcast:
      return plan_broadcast();
    default:
      return plan_messages();
  }
}

void TwoLevelPlan::plan_reduction() {
  const DType dtype = collective_.dtype;
  const Reducer reducer(collective_.reduction, dtype, std::ssize(peers_.hosts.host_of));
  std::byte* const output = operation_.output_;
  if (collective_.kind == Kind::kAllReduce) {
    const std::span<const std::byte> partial = reduce_on_host(reducer, output);
    meet([=](Meeting& meeting) { meeting.all_reduce(reducer, partial, output); });
    return hand_back({output, static_cast<size_t>(elements_ * size_of(dtype))});
  }
  Dims shares = collective_.counts;
  if (collective_.kind == Kind::kReduce) {
    shares.assign(ranks_, 0);
    shares[collective_.root] = elements_;
  }
  const std::span<const std::byte> partial = reduce_on_host(reducer, nullptr);
  Dims shares_here(ranks_);
  int64_t count_here = 0;
  for (int64_t rank : peers_.neighbours()) count_here += shares_here[rank] = shares[rank];
  const bool is_all_own = count_here == shares[peers_.rank];
  std::byte* const results =
      is_leader_ && !is_all_own ? scratch(count_here * size_of(dtype)).data() : output;
  meet([=, pieces = pieces_of(shares, peers_.hosts)](Meeting& meeting) {
    meeting.reduce_scatter(reducer, partial, pieces, results);
  });
  Traffic traffic(ranks_);
  if (is_leader_) traffic.outgoing = split<const std::byte>(results, shares_here, dtype);
  traffic.incoming[leader_] = {output, static_cast<size_t>(shares[peers_.rank] * size_of(dtype))};
  operation_.add_exchange(traffic);
}

std::span<const std::byte> TwoLevelPlan::reduce_on_host(const Reducer& reducer, std::byte* place) {
  const size_t bytes = elements_ * size_of(reducer.partial_dtype());
  std::span<const std::byte> own(operation_.input_, bytes);
  if (reducer.partial_dtype() != collective_.dtype) {
    place = scratch(bytes).data();
    reducer.widen(operation_.input_, elements_, place);
    own = {place, bytes};
  }
  Traffic traffic(ranks_);
  traffic.outgoing[leader_] = own;
  if (is_leader_ && peers_.neighbours().size() > 1) {
    traffic.reduction = reducer.partial_reduction();
    traffic.dtype = reducer.partial_dtype();
    own = traffic.reduced = place != nullptr ? std::span(place, bytes) : scratch(bytes);
  }
  operation_.add_exchange(traffic);
  return own;
}

void TwoLevelPlan::plan_all_gather() {
  const DType dtype = collective_.dtype;
  const std::span output(operation_.output_, elements_ * size_of(dtype));
  Traffic traffic(ranks_);
  traffic.outgoing[leader_] = {
      operation_.input_, static_cast<size_t>(collective_.counts[peers_.rank] * size_of(dtype))};
  if (is_leader_) traffic.incoming = split(output.data(), collective_.counts, dtype);
  operation_.add_exchange(traffic);
  meet([=, pieces = pieces_of(collective_.counts, peers_.hosts)](Meeting& meeting) {
    meeting.all_gather(dtype, pieces, output);
  });
  hand_back(output);
}

void TwoLevelPlan::plan_broadcast() {
  const int64_t root = collective_.root;
  // The root's array is only read.
  const std::span array(
      peers_.rank == root ? const_cast<std::byte*>(operation_.input_) : operation_.output_,
      elements_ * size_of(collective_.dtype));
  Traffic traffic(ranks_);
  if (peers_.rank == root) traffic.outgoing[leader_] = array;
  if (is_leader_) traffic.incoming[root] = array;
  operation_.add_exchange(traffic);
  meet(
      [=, host = peers_.hosts.host_of[root]](Meeting& meeting) { meeting.broadcast(host, array); });
  hand_back(array, root);
}

void TwoLevelPlan::plan_messages() {
  Traffic traffic = operation_.direct_traffic();
  operation_.add_exchange(traffic);
  meet([](Meeting& meeting) { meeting.greet(); });
  operation_.steps_.push_back(
      std::make_unique<Mailing>(operation_.call_, peers_, std::move(traffic)));
}

void TwoLevelPlan::meet(Agenda agenda) {
  if (is_leader_) {
    const auto job = [&operation = operation_, agenda = std::move(agenda)](Wire& wire) {
      Meeting meeting(wire, operation.call_, operation.peers_.hosts, operation.greeting_.balance());
      agenda(meeting);
      operation.remote_balance_ = meeting.remote_balance();
    };
    operation_.steps_.push_back(std::make_unique<Errand>(peers_, job));
  }
  hand_back(std::as_writable_bytes(std::span(&operation_.remote_balance_, 1)));
}

void TwoLevelPlan::hand_back(std::span<std::byte> array, int64_t except) {
  if (peers_.neighbours().size() == 1) return;
  Traffic traffic(ranks_);
  for (int64_t rank : peers_.neighbours()) {
    if (rank == leader_ || rank == except) continue;
    if (is_leader_) traffic.outgoing[rank] = array;
    if (rank == peers_.rank) traffic.incoming[leader_] = array;
  }
  operation_.add_exchange(traffic);
}

std::span<std::byte> TwoLevelPlan::scratch(size_t bytes) {
  return {operation_.scratch_.emplace_back(make_scratch(bytes)).get(), bytes};
}

}  // namespace torch_pjrt::transport
