#include "transport/engine.h"

#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/text.h"

namespace torch_pjrt::transport {
namespace {

using Clock = std::chrono::steady_clock;

// Waking from a sleep takes tens of microseconds, so a wait first yields for a little longer.
constexpr std::chrono::microseconds kSpin(500);
constexpr int kLongestSleepMs = 50;
// A sender that is further ahead of its receiver than this waits for it.
constexpr size_t kMostUnsentBytes = size_t{1} << 30;
// A smaller collective is done sooner than the background thread would wake.
constexpr int64_t kFewestBackgroundBytes = int64_t{64} << 10;

void abort_group(Member& group, const std::string& reason) {
  group.fail(str_cat("aborted by rank ", group.membership.members[group.peers.rank], ": ", reason));
}

}  // namespace

Engine::Engine() : bell_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}

Engine::~Engine() {
  Lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  has_work_.notify_all();
  if (background_.joinable()) background_.join();
}

GroupId Engine::add(Membership membership, Connections connections) {
  const Lock lock(mutex_);
  groups_[++last_id_] =
      std::make_shared<Member>(std::move(membership), std::move(connections), [this] { wake(); });
  return last_id_;
}

std::vector<GroupId> Engine::groups() {
  const Lock lock(mutex_);
  std::vector<GroupId> ids;
  for (const auto& [id, group] : groups_) ids.push_back(id);
  return ids;
}

std::shared_ptr<Member> Engine::find(GroupId id) {
  const auto found = groups_.find(id);
  if (found == groups_.end()) throw Error("this xla process group has been destroyed");
  return found->second;
}

void Engine::close(GroupId id) {
  Lock lock(mutex_);
  if (!groups_.contains(id)) return;
  const std::shared_ptr<Member> group = find(id);
  std::exception_ptr undelivered;
  try {
    if (!group->has_failed()) drain_outboxes(lock, *group, 0);
  } catch (const Error&) {
    undelivered = std::current_exception();
  }
  groups_.erase(id);
  lock.unlock();
  group->leave();
  if (undelivered) std::rethrow_exception(undelivered);
}

void Engine::abort(GroupId id, const std::string& reason) {
  const Lock lock(mutex_);
  if (groups_.contains(id)) abort_group(*find(id), reason);
}

void Engine::abort_unfinished(const std::string& reason) {
  const Lock lock(mutex_);
  for (const auto& [id, group] : groups_) {
    if (group->has_operations()) abort_group(*group, reason);
  }
}

void Engine::set_timeout(GroupId id, std::chrono::milliseconds timeout) {
  const Lock lock(mutex_);
  find(id)->membership.timeout = timeout;
}

void Engine::set_compiling(bool is_compiling) {
  const Lock lock(mutex_);
  for (const auto& [id, group] : groups_) group->set_compiling(is_compiling);
}

int64_t Engine::start(GroupId id, const Collective& collective, const void* input, void* output) {
  const Lock lock(mutex_);
  Member& group = *find(id);
  const int64_t number = group.start(collective, input, output);
  advance_all();
  const int64_t count = std::reduce(collective.counts.begin(), collective.counts.end());
  if (group.peers.messenger && count * size_of(collective.dtype) >= kFewestBackgroundBytes)
    call_background();
  return number;
}

void Engine::finish(GroupId id, int64_t number, Timeout timeout) {
  Lock lock(mutex_);
  const std::shared_ptr<Member> group = find(id);
  Goal goal = group->completion_of(number);
  goal.timeout = timeout;
  drive(lock, *group, goal);
}

bool Engine::finishes_soon(GroupId id, int64_t number) {
  Lock lock(mutex_);
  const std::shared_ptr<Member> group = find(id);
  const Goal goal = group->completion_of(number);
  const auto is_settled = [&] { return goal.reached() || group->has_failed(); };
  is_waiting_ = true;
  for (const auto end = Clock::now() + kSpin; !is_settled() && Clock::now() < end;) {
    if (!advance_all()) yield(lock, *group);
  }
  is_waiting_ = false;
  return is_settled();
}

void Engine::send(GroupId id, int64_t peer, const Envelope& envelope, const void* data) {
  Message message(envelope);
  if (envelope.count != 0) std::memcpy(message.data.get(), data, envelope.bytes());
  Lock lock(mutex_);
  const std::shared_ptr<Member> group = find(id);
  if (group->has_left(peer)) group->fail(group->loss_message(peer, "a send"));
  group->check();
  drain_outboxes(lock, *group, kMostUnsentBytes);
  group->post(peer, std::move(message));
  if (group->peers.mailboxes[peer].unsent_bytes() != 0) call_background();
}

void Engine::receive(GroupId id, int64_t peer, const Envelope& envelope, int64_t number,
                     void* data) {
  const Scratch message = take_message(id, peer, envelope, number);
  if (envelope.count != 0) std::memcpy(data, message.get(), envelope.bytes());
}

Scratch Engine::take_message(GroupId id, int64_t peer, const Envelope& envelope, int64_t number) {
  Lock lock(mutex_);
  const std::shared_ptr<Member> group = find(id);
  Mailbox& mailbox = group->peers.mailboxes[peer];
  const auto title = [&] { return str_cat("recv #", number + 1, " with tag ", envelope.tag); };
  const auto sender = [&] { return Dims{peer}; };
  drive(lock, *group, {[&] { return mailbox.has(envelope.tag, number); }, title, sender, sender});
  Message message = mailbox.take(envelope.tag, number);
  const Envelope& sent = message.envelope;
  if (sent.dtype != envelope.dtype || sent.count != envelope.count) {
    const Dims& members = group->membership.members;
    group->fail(str_cat("ranks disagree on ", title(), ": rank ", members[peer], " sent ",
                        sent.count, ' ', name_of(sent.dtype), " elements, but rank ",
                        members[group->peers.rank], " expected ", envelope.count, ' ',
                        name_of(envelope.dtype), " elements"));
    group->check();
  }
  return std::move(message.data);
}

int64_t Engine::wait_for_sender(GroupId id, int64_t tag, const Dims& numbers) {
  Lock lock(mutex_);
  const std::shared_ptr<Member> group = find(id);
  const int64_t rank = group->peers.rank;
  const auto others = [&] { return other_axes(std::ssize(numbers), {rank}); };
  int64_t sender = -1;
  const auto any_arrived = [&] {
    for (const auto& [peer, mailbox] : group->peers.mailboxes) {
      if (sender < 0 && peer != rank && mailbox.has(tag, numbers[peer])) sender = peer;
    }
    return sender >= 0;
  };
  drive(lock, *group,
        {.reached = any_arrived,
         .title = [&] { return str_cat("recv from any rank with tag ", tag); },
         .needed = others,
         .absent = others,
         .any_peer_will_do = true});
  return sender;
}

bool Engine::is_due(GroupId id, int64_t peer, int64_t tag, int64_t number) {
  const Lock lock(mutex_);
  Member& group = *find(id);
  // A waiting thread moves the messages itself, and would not wake for what was moved here.
  while (!is_waiting_ && group.advance_messages()) {
  }
  return group.peers.mailboxes[peer].has(tag, number) || group.has_failed() ||
         group.has_left(peer) || (peer != group.peers.rank && group.abort_of(peer));
}

void Engine::check_alive(const Dims& ranks) {
  const Lock lock(mutex_);
  // All are named, since one may have left only because another died.
  std::string gone;
  for (const auto& [id, group] : groups_) {
    if (group->membership.name != kDefaultGroup) continue;
    Dims known = ranks;
    std::erase_if(known, [&](int64_t rank) { return rank >= std::ssize(group->peers.links); });
    for (int64_t rank : group->departed(known))
      gone += str_cat(gone.empty() ? "rank " : " and rank ", rank);
  }
  if (!gone.empty()) throw Error(gone + " died or left before the group could be formed");
}

void Engine::drain_outboxes(Lock& lock, Member& group, size_t allowed_bytes) {
  const auto behind = [&] { return group.peers_with_unsent(allowed_bytes); };
  drive(lock, group, {[&] { return behind().empty(); }, [] { return "a send"; }, behind, behind});
}

void Engine::drive(Lock& lock, Member& group, const Goal& goal) {
  is_waiting_ = true;
  Clock::time_point group_moved = Clock::now();
  Clock::time_point anything_moved = group_moved;
  uint64_t moves = group.moves();
  // Ranks on other hosts are asked how far they are before a timeout is declared.
  std::optional<Member::Roll> roll;
  while (!goal.reached() && !group.has_failed()) {
    const Clock::time_point now = Clock::now();
    if (std::exchange(moves, group.moves()) != group.moves()) {
      group_moved = now;
      roll.reset();
    }
    if (advance_all()) {
      anything_moved = now;
    } else if (now - anything_moved < kSpin) {
      yield(lock, group);
    } else if (const auto obstacle = group.obstacle(goal, now - group_moved)) {
      if (!group.advance()) group.fail(*obstacle);  // The peer may have written its part just now.
    } else if (now - group_moved <= goal.timeout.value_or(group.membership.timeout)) {
      sleep(lock);
    } else if (group.peers.messenger && !roll) {
      lock.unlock();
      roll = group.peers.messenger->call_roll();
      lock.lock();
    } else {
      group.fail(group.timeout_message(goal, roll.value_or(Member::Roll())));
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

void Engine::yield(Lock& lock, Member& awaited) {
  lock.unlock();
  const bool has_made_way = Crowding::yield();
  lock.lock();
  if (awaited.announce_core() && has_made_way) {
    crowding_.leave_core(awaited.peers.neighbours().size());
    awaited.announce_core();
  }
}

void Engine::sleep(Lock& lock) {
  const auto groups = groups_;  // Keeps the sockets open while they are polled.
  const auto for_each_link = [&](auto visit) {
    for (const auto& [id, group] : groups) {
      for (const auto& link : group->peers.links) {
        if (link) visit(*link);
      }
    }
  };
  std::vector<pollfd> watched = {{.fd = bell_.get(), .events = POLLIN}};
  for_each_link([&](Link& link) { link.prepare_sleep(watched); });
  if (!advance_all()) {
    lock.unlock();
    poll(watched.data(), watched.size(), kLongestSleepMs);
    lock.lock();
  }
  eventfd_t rings = 0;
  eventfd_read(bell_.get(), &rings);
  for_each_link([](Link& link) { link.finish_sleep(); });
}

void Engine::wake() {
  if (is_waiting_) {
    eventfd_write(bell_.get(), 1);
  } else {
    has_work_.notify_all();
  }
}

void Engine::call_background() {
  if (!background_.joinable()) background_ = std::thread([this] { work_in_background(); });
  has_work_.notify_all();
}

// Polls, since the sockets' wake-up calls belong to the thread that waits.
void Engine::work_in_background() {
  constexpr std::chrono::microseconds kShortest(50);
  constexpr std::chrono::microseconds kLongest(5000);
  pthread_setname_np(pthread_self(), "xla transport");
  std::chrono::microseconds pause = kShortest;
  Lock lock(mutex_);
  while (!stopping_) {
    bool moved = false;
    bool has_work = false;
    for (const auto& [id, group] : groups_) {
      const bool spans_hosts = group->peers.messenger != nullptr;
      if (!is_waiting_) moved |= spans_hosts ? group->advance() : group->advance_messages();
      has_work |= !group->has_failed() && ((spans_hosts && group->has_operations()) ||
                                           !group->peers_with_unsent(0).empty());
    }
    pause = moved ? kShortest : is_waiting_ ? kLongest : std::min(2 * pause, kLongest);
    if (!has_work) {
      has_work_.wait(lock);
    } else if (moved) {
      lock.unlock();
      sched_yield();
      lock.lock();
    } else {
      has_work_.wait_for(lock, pause);
    }
  }
}

}  // namespace torch_pjrt::transport
