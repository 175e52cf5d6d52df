#include "transport/engine.h"

#include <sched.h>

#include <algorithm>
#include <cstring>

#include "base/text.h"

namespace torch_pjrt::transport {
namespace {

using Clock = std::chrono::steady_clock;

// Waking from a sleep takes tens of microseconds, so a wait first yields for a little longer.
constexpr std::chrono::microseconds kSpin(500);
constexpr int kLongestSleepMs = 50;
// A sender that is further ahead of its receiver than this waits for it.
constexpr size_t kMostUnsentBytes = size_t{1} << 30;

}  // namespace

struct Engine::Group : Membership, Connections {
  bool advance() {
    if (failure) return false;
    bool moved = advance_messages();
    try {
      if (!operations.empty()) moved |= operations.front().advance(links);
    } catch (const Error& error) {
      fail(error.what());
      return true;
    }
    if (!operations.empty() && operations.front().is_complete()) {
      completed = operations.front().number();
      operations.pop_front();
    }
    if (moved) ++varies;
    return moved;
  }

  bool advance_messages() {
    bool moved = false;
    for (size_t peer = 0; peer < links.size(); ++peer) {
      if (links[peer] && !failure) moved |= mailboxes[peer].advance(*links[peer]);
    }
    return moved;
  }

  bool is_gone(int64_t peer) const { return links[peer]->peer_left() || links[peer]->peer_abort(); }

  Dims peers_with_unsent(size_t allowed_bytes) const {
    Dims peers = range(0, std::ssize(links));
    std::erase_if(peers,
                  [&](int64_t peer) { return mailboxes[peer].unsent_bytes() <= allowed_bytes; });
    return peers;
  }

  // Why the goal can never be reached, if so.
  std::optional<std::string> obstacle(const Goal& goal) const {
    const Dims needed = goal.needed();
    const auto gone = [&](int64_t peer) { return peer != rank && is_gone(peer); };
    const auto first = std::ranges::find_if(needed, gone);
    if (first == needed.end() || (goal.any_peer_will_do && !std::ranges::all_of(needed, gone))) {
      return std::nullopt;
    }
    return links[*first]->peer_abort().value_or(str_cat("rank ", members[*first],
                                                        " died or left the group before ",
                                                        goal.title(), " was complete"));
  }

  void fail(const std::string& reason) {
    if (failure) return;
    failure = reason;
    operations.clear();
    for (const auto& link : links) {
      if (link) link->abort(reason);
    }
  }

  void check() const {
    if (failure) throw Error(str_cat("xla process group '", name, "': ", *failure));
  }

  std::vector<Mailbox> mailboxes = std::vector<Mailbox>(members.size());
  std::deque<Operation> operations;
  int64_t started = 0;
  int64_t completed = 0;
  uint64_t varies = 0;
  std::optional<std::string> failure;
};

Engine::~Engine() {
  Lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  has_mail_.notify_all();
  if (postman_.joinable()) postman_.join();
}

GroupId Engine::add(Membership membership, Connections connections) {
  const Lock lock(mutex_);
  groups_[++last_id_].reset(new Group{std::move(membership), std::move(connections)});
  return last_id_;
}

std::vector<GroupId> Engine::groups() {
  const Lock lock(mutex_);
  std::vector<GroupId> ids;
  for (const auto& [id, group] : groups_) ids.push_back(id);
  return ids;
}

std::shared_ptr<Engine::Group> Engine::find(GroupId id) {
  const auto found = groups_.find(id);
  if (found == groups_.end()) throw Error("this xla process group has been destroyed");
  return found->second;
}

void Engine::close(GroupId id) {
  Lock lock(mutex_);
  if (!groups_.contains(id)) return;
  const std::shared_ptr<Group> group = find(id);
  std::exception_ptr undelivered;
  try {
    if (!group->failure) drain_outboxes(lock, *group, 0);
  } catch (const Error&) {
    undelivered = std::current_exception();
  }
  groups_.erase(id);
  const auto patience = group->failure ? std::chrono::seconds(1) : group->timeout;
  lock.unlock();
  for (const auto& relay : group->relays) relay->close();
  const Clock::time_point deadline = Clock::now() + patience;
  for (const auto& relay : group->relays) relay->wait_closed(deadline);
  for (const auto& link : group->links) {
    if (link) link->hang_up();
  }
  if (undelivered) std::rethrow_exception(undelivered);
}

void Engine::abort(GroupId id, const std::string& reason) {
  const Lock lock(mutex_);
  if (!groups_.contains(id)) return;
  Group& group = *find(id);
  group.fail(str_cat("aborted by rank ", group.members[group.rank], ": ", reason));
}

void Engine::set_timeout(GroupId id, std::chrono::milliseconds timeout) {
  const Lock lock(mutex_);
  find(id)->timeout = timeout;
}

int64_t Engine::start(GroupId id, const Collective& collective, const void* input, void* output) {
  const Lock lock(mutex_);
  Group& group = *find(id);
  for (const auto& link : group.links) {
    if (const auto reason = link ? link->peer_abort() : std::nullopt) group.fail(*reason);
  }
  group.check();
  group.operations.emplace_back(collective, group.rank, group.members, ++group.started,
                                static_cast<const std::byte*>(input),
                                static_cast<std::byte*>(output));
  advance_all();
  return group.started;
}

void Engine::finish(GroupId id, int64_t number, Timeout timeout) {
  Lock lock(mutex_);
  const std::shared_ptr<Group> group = find(id);
  const std::deque<Operation>& queue = group->operations;
  drive(lock, *group,
        {.reached = [&] { return group->completed >= number; },
         .title = [&] { return queue.front().title(); },
         .needed = [&] { return queue.front().needed(group->links); },
         .absent = [&] { return queue.front().absent(); },
         .timeout = timeout});
}

void Engine::send(GroupId id, int64_t peer, const Envelope& envelope, const void* data) {
  Message message(envelope);
  if (envelope.count != 0) std::memcpy(message.data.get(), data, envelope.bytes());
  Lock lock(mutex_);
  const std::shared_ptr<Group> group = find(id);
  group->check();
  Mailbox& mailbox = group->mailboxes[peer];
  if (peer == group->rank) return mailbox.deliver(std::move(message));
  if (group->links[peer]->check_peer_left()) {
    const auto obstacle =
        group->obstacle({.title = [] { return "a send"; }, .needed = [&] { return Dims{peer}; }});
    if (obstacle) group->fail(*obstacle);
    group->check();
  }
  drain_outboxes(lock, *group, kMostUnsentBytes);
  mailbox.post(std::move(message));
  while (mailbox.unsent_bytes() != 0 && mailbox.advance(*group->links[peer])) {
  }
  if (mailbox.unsent_bytes() == 0) return;
  if (!postman_.joinable()) postman_ = std::thread([this] { send_in_background(); });
  has_mail_.notify_all();
}

void Engine::receive(GroupId id, int64_t peer, const Envelope& envelope, int64_t number,
                     void* data) {
  Lock lock(mutex_);
  const std::shared_ptr<Group> group = find(id);
  Mailbox& mailbox = group->mailboxes[peer];
  const auto title = [&] { return str_cat("recv #", number + 1, " with tag ", envelope.tag); };
  const auto sender = [&] { return Dims{peer}; };
  drive(lock, *group, {[&] { return mailbox.has(envelope.tag, number); }, title, sender, sender});
  const Message message = mailbox.take(envelope.tag, number);
  const Envelope& sent = message.envelope;
  if (sent.dtype != envelope.dtype || sent.count != envelope.count) {
    group->fail(str_cat("ranks disagree on ", title(), ": rank ", group->members[peer], " sent ",
                        sent.count, ' ', name_of(sent.dtype), " elements, but rank ",
                        group->members[group->rank], " expected ", envelope.count, ' ',
                        name_of(envelope.dtype), " elements"));
    group->check();
  }
  lock.unlock();
  if (envelope.count != 0) std::memcpy(data, message.data.get(), envelope.bytes());
}

int64_t Engine::wait_for_sender(GroupId id, int64_t tag, const Dims& numbers) {
  Lock lock(mutex_);
  const std::shared_ptr<Group> group = find(id);
  const auto peers = [&] { return other_axes(std::ssize(numbers), {group->rank}); };
  int64_t sender = -1;
  const auto any_arrived = [&] {
    for (int64_t peer : peers()) {
      if (sender < 0 && group->mailboxes[peer].has(tag, numbers[peer])) sender = peer;
    }
    return sender >= 0;
  };
  drive(lock, *group,
        {any_arrived, [&] { return str_cat("recv from any rank with tag ", tag); }, peers, peers,
         true});
  return sender;
}

bool Engine::is_due(GroupId id, int64_t peer, int64_t tag, int64_t number) {
  const Lock lock(mutex_);
  Group& group = *find(id);
  // A waiting thread moves the messages itself, and would not wake for what was moved here.
  while (!is_waiting_ && group.advance_messages()) {
  }
  return group.mailboxes[peer].has(tag, number) || group.failure ||
         (peer != group.rank && (group.links[peer]->check_peer_left() || group.is_gone(peer)));
}

void Engine::check_alive(const Dims& ranks) {
  const Lock lock(mutex_);
  for (const auto& [id, group] : groups_) {
    for (int64_t rank : group->name == kDefaultGroup ? ranks : Dims()) {
      if (rank < std::ssize(group->links) && group->links[rank] &&
          group->links[rank]->check_peer_left()) {
        throw Error(str_cat("rank ", rank, " died or left before a group with it could be formed"));
      }
    }
  }
}

void Engine::drain_outboxes(Lock& lock, Group& group, size_t allowed_bytes) {
  const auto behind = [&] { return group.peers_with_unsent(allowed_bytes); };
  drive(lock, group, {[&] { return behind().empty(); }, [] { return "a send"; }, behind, behind});
}

void Engine::drive(Lock& lock, Group& group, const Goal& goal) {
  is_waiting_ = true;
  Clock::time_point group_moved = Clock::now();
  Clock::time_point anything_moved = group_moved;
  uint64_t varies = group.varies;
  while (!goal.reached() && !group.failure) {
    const Clock::time_point now = Clock::now();
    const std::chrono::milliseconds timeout = goal.timeout.value_or(group.timeout);
    if (std::exchange(varies, group.varies) != group.varies) group_moved = now;
    if (advance_all()) {
      anything_moved = now;
    } else if (now - anything_moved < kSpin) {
      lock.unlock();
      sched_yield();
      lock.lock();
    } else if (const auto obstacle = group.obstacle(goal)) {
      if (!group.advance()) group.fail(*obstacle);  // The peer may have written its part just now.
    } else if (now - group_moved > timeout) {
      const Dims absent = goal.absent();
      group.fail(str_cat(goal.title(), " timed out on rank ", group.members[group.rank], " after ",
                         timeout.count(), " ms: ranks [",
                         join(pick(group.members, absent.empty() ? goal.needed() : absent)),
                         absent.empty() ? "] stopped partway" : "] have not arrived"));
    } else {
      sleep(lock);
    }
  }
  is_waiting_ = false;
  if (!goal.reached()) group.check();
}

bool Engine::advance_all() {
  bool moved = false;
  for (const auto& [id, group] : groups_) moved |= group->advance();
  return moved;
}

void Engine::sleep(Lock& lock) {
  const auto groups = groups_;  // Keeps the sockets open while they are polled.
  const auto for_each_link = [&](auto visit) {
    for (const auto& [id, group] : groups) {
      for (const auto& link : group->links) {
        if (link) visit(*link);
      }
    }
  };
  std::vector<pollfd> watched;
  for_each_link([&](Link& link) { link.prepare_sleep(watched); });
  if (!advance_all()) {
    lock.unlock();
    poll(watched.data(), watched.size(), kLongestSleepMs);
    lock.lock();
  }
  for_each_link([](Link& link) { link.finish_sleep(); });
}

// Polls, since the sockets' wake-up calls belong to the thread that waits.
void Engine::send_in_background() {
  constexpr std::chrono::microseconds kShortest(50);
  constexpr std::chrono::microseconds kLongest(5000);
  std::chrono::microseconds pause = kShortest;
  Lock lock(mutex_);
  while (!stopping_) {
    bool moved = false;
    bool unsent = false;
    for (const auto& [id, group] : groups_) {
      moved |= !is_waiting_ && group->advance_messages();
      unsent |= !group->failure && !group->peers_with_unsent(0).empty();
    }
    pause = moved ? kShortest : std::min(2 * pause, kLongest);
    if (!unsent) {
      has_mail_.wait(lock);
    } else if (!moved) {
      has_mail_.wait_for(lock, pause);
    }
  }
}

}  // namespace torch_pjrt::transport
