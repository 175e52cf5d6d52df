#include "transport/member.h"

#include <sched.h>

#include <algorithm>

#include "base/text.h"
#include "transport/two_level_plan.h"

namespace torch_pjrt::transport {
namespace {

using namespace std::chrono_literals;

// Peers on other hosts are watched once a wait has lasted this long. If any will do, they are
// probed instead, ever more rarely.
constexpr Member::Duration kShortestProbePeriod = 250ms;
constexpr Member::Duration kLongestProbePeriod = 5s;
// What a peer sent before its connection closed may take a while to be acted on.
constexpr Member::Duration kGrace = 1s;
constexpr Member::Duration kGraceAfterBreakage = 100ms;
// A broken wire is explained by a notice or a death, or else by the wire's own words.
constexpr Member::Duration kWaitForExplanation = 3s;

}  // namespace

Member::Member(Membership membership, Connections connections, const std::function<void()>& wake)
    : membership(std::move(membership)),
      peers{this->membership.rank, std::move(connections.hosts), std::move(connections.links)} {
  if (connections.switchboard) {
    peers.messenger = std::make_unique<Messenger>(
        std::move(connections.switchboard), this->membership.members[peers.rank],
        other_axes(std::ssize(peers.links), {peers.rank}), wake);
  }
  if (connections.wire) {
    peers.courier = std::make_unique<Courier>(std::move(connections.wire), wake);
    peers.messenger->watch(peers.partners());
  }
}

Member::~Member() {
  if (peers.courier) peers.courier->stop();  // Its job refers to an operation.
}

int64_t Member::start(const Collective& collective, const void* input, void* output) {
  if (const std::optional<std::string> reason = heard_abort()) fail(*reason);
  check();
  operations_.emplace_back(Call(collective, status_.started + 1, peers.rank, membership.members),
                           peers, static_cast<const std::byte*>(input),
                           static_cast<std::byte*>(output),
                           [](Operation& operation) { TwoLevelPlan(operation).write(); });
  announce_core();
  ++status_.started;
  if (peers.messenger) peers.messenger->set_status(status_);
  return status_.started;
}

bool Member::announce_core() {
  const int core = sched_getcpu();
  bool is_taken = false;
  for (int64_t peer : peers.neighbours()) {
    if (peer == peers.rank) continue;
    peers.links[peer]->set_core(core);
    is_taken = is_taken || (peer < peers.rank && peers.links[peer]->is_peer_on(core));
  }
  return is_taken;
}

Goal Member::completion_of(int64_t number) const {
  return {.reached = [this, number] { return completed_ >= number; },
          .title = [this] { return operations_.front().call().title(); },
          .needed = [this] { return operations_.front().needed(); },
          .absent = [this] { return operations_.front().absent(); },
          .number = [this] { return completed_ + 1; }};
}

void Member::post(int64_t peer, Message message) {
  if (peers.is_remote(peer)) return peers.messenger->send(peer, std::move(message));
  Mailbox& mailbox = peers.mailboxes[peer];
  if (peer == peers.rank) return mailbox.deliver(std::move(message));
  mailbox.post(std::move(message));
  while (mailbox.unsent_bytes() != 0 && mailbox.advance(*peers.links[peer])) {
  }
}

Dims Member::peers_with_unsent(size_t allowed_bytes) const {
  Dims behind = peers.messenger ? peers.messenger->peers_behind(allowed_bytes) : Dims();
  for (const auto& [peer, mailbox] : peers.mailboxes) {
    if (mailbox.unsent_bytes() > allowed_bytes) behind.push_back(peer);
  }
  return behind;
}

bool Member::advance() {
  if (failure_) return false;
  bool moved = advance_messages();
  try {
    while (!operations_.empty()) {
      moved |= operations_.front().advance();
      if (!operations_.front().is_complete()) break;
      ++completed_;
      operations_.pop_front();
    }
  } catch (const Error& error) {
    fail(error.what());
    return true;
  }
  if (moved) ++moves_;
  return moved;
}

bool Member::advance_messages() {
  if (failure_) return false;
  bool moved = false;
  for (int64_t peer : peers.neighbours()) {
    if (peer != peers.rank) moved |= peers.mailboxes[peer].advance(*peers.links[peer]);
  }
  if (!peers.messenger) return moved;
  for (auto& [peer, message] : peers.messenger->take_arrivals()) {
    peers.mailboxes[peer].deliver(std::move(message));
    moved = true;
  }
  return moved;
}

std::optional<std::string> Member::obstacle(const Goal& goal, Duration stalled) {
  const Dims needed = goal.needed();
  const auto breakage = peers.courier ? peers.courier->breakage() : std::nullopt;
  if (peers.messenger) {
    const std::optional<Messenger::Abort> abort = peers.messenger->heard_abort();
    if (abort && (breakage || abort->completed < goal.number())) return abort->reason;
    if (stalled >= kShortestProbePeriod && goal.any_peer_will_do) {
      peers.messenger->probe(peers.remote(needed),
                             std::clamp(stalled / 4, kShortestProbePeriod, kLongestProbePeriod));
    } else if (stalled >= kShortestProbePeriod) {
      peers.messenger->watch(peers.remote(needed));
    }
  }
  const auto is_gone = [&](int64_t peer) {
    if (peers.is_remote(peer))
      return peers.messenger->is_gone(peer, goal.number(), breakage ? kGraceAfterBreakage : kGrace);
    return peer != peers.rank &&
           (peers.links[peer]->peer_left() || peers.links[peer]->peer_abort());
  };
  const auto first = std::ranges::find_if(needed, is_gone);
  if (first != needed.end() && (!goal.any_peer_will_do || std::ranges::all_of(needed, is_gone)))
    return loss_message(*first, goal.title());
  if (breakage && std::chrono::steady_clock::now() - breakage->since > kWaitForExplanation)
    return str_cat("the connection between hosts broke during ", goal.title(), ": ",
                   breakage->cause);
  return std::nullopt;
}

Dims Member::departed(const Dims& among) {
  if (peers.messenger) peers.messenger->probe(peers.remote(among), kShortestProbePeriod);
  Dims gone = among;
  std::erase_if(gone, [&](int64_t peer) {
    if (peers.is_remote(peer)) return !peers.messenger->is_gone(peer, Goal::kMessage, {});
    return peer == peers.rank || !peers.links[peer]->check_peer_left();
  });
  return gone;
}

std::optional<std::string> Member::heard_abort() const {
  for (int64_t peer : peers.neighbours()) {
    if (peer == peers.rank) continue;
    if (std::optional<std::string> reason = peers.links[peer]->peer_abort()) return reason;
  }
  const auto abort = peers.messenger ? peers.messenger->heard_abort() : std::nullopt;
  return abort ? std::optional(abort->reason) : std::nullopt;
}

std::optional<std::string> Member::abort_of(int64_t peer) const {
  return peers.links[peer] ? peers.links[peer]->peer_abort() : heard_abort();
}

std::string Member::loss_message(int64_t peer, const std::string& title) const {
  return abort_of(peer).value_or(str_cat("rank ", membership.members[peer],
                                         " died or left the group before ", title,
                                         " was complete"));
}

std::string Member::timeout_message(const Goal& goal, const Roll& roll) const {
  const bool is_collective = goal.number() != Goal::kMessage;
  const Dims absent = goal.absent();
  Dims late;
  Dims silent;
  Dims compiling;
  for (int64_t peer : other_axes(std::ssize(peers.links), {peers.rank})) {
    const auto answer = roll.find(peer);
    const bool is_silent = peers.messenger && answer == roll.end();
    const bool is_behind =
        peers.messenger && is_collective && (is_silent || answer->second.started < goal.number());
    if (!is_behind && std::ranges::count(absent, peer) == 0) continue;
    late.push_back(peer);
    if (is_silent) silent.push_back(peer);
    if (peers.is_remote(peer) ? !is_silent && answer->second.is_compiling
                              : peers.links[peer]->is_peer_compiling())
      compiling.push_back(peer);
  }
  const auto clause = [&](const char* lead, const Dims& ranks, const char* predicate) {
    return ranks.empty()
               ? std::string()
               : str_cat(lead, "ranks [", join(pick(membership.members, ranks)), "] ", predicate);
  };
  return str_cat(goal.title(), " timed out on rank ", membership.members[peers.rank], " after ",
                 goal.timeout.value_or(membership.timeout).count(), " ms",
                 late.empty() ? clause(": ", goal.needed(), "stopped partway")
                              : clause(": ", late, "have not arrived"),
                 clause("; ", silent, "do not answer, and may be stopped or cut off"),
                 clause("; ", compiling, "are compiling, for which the timeout must allow"));
}

void Member::set_compiling(bool is_compiling) {
  status_.is_compiling = is_compiling;
  if (peers.messenger) peers.messenger->set_status(status_);
  for (const auto& link : peers.links) {
    if (link) link->set_compiling(is_compiling);
  }
}

void Member::fail(const std::string& reason) {
  if (failure_) return;
  failure_ = reason;
  // Only the rank that finds a fault tells all the others.
  if (peers.messenger && reason != heard_abort())
    peers.messenger->announce_abort({reason, completed_});
  for (const auto& link : peers.links) {
    if (link) link->abort(reason);
  }
  if (peers.courier) peers.courier->stop();
  operations_.clear();
}

void Member::check() const {
  if (failure_) throw Error(str_cat("xla process group '", membership.name, "': ", *failure_));
}

void Member::leave() {
  if (peers.courier && !failure_) peers.messenger->say_goodbye(peers.partners(), completed_);
  if (peers.messenger) peers.messenger->stop();
  if (peers.courier) peers.courier->stop();
  for (const auto& link : peers.links) {
    if (link) link->hang_up();
  }
}

}  // namespace torch_pjrt::transport
