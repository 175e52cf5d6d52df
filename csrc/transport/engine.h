// The engine moves the bytes of all of a rank's groups.
//
// Starting never blocks. Waiting drives everything that has been started, in every group, so ranks
// may use groups in different orders. Between those calls a background thread moves messages, and
// large collectives among several hosts. One thread waits at a time; the other methods may be
// called from any.
//
// The first failure in a group aborts it for good, on every rank, with the same message.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "transport/crowding.h"
#include "transport/member.h"

namespace torch_pjrt::transport {

using GroupId = int64_t;
// The name of the group of all ranks, which ends only when a rank does.
constexpr std::string_view kDefaultGroup = "default";

class Engine {
 public:
  Engine();
  ~Engine();

  GroupId add(Membership membership, Connections connections);
  std::vector<GroupId> groups();
  // Delivers the messages that are still unsent, and leaves the group.
  void close(GroupId id);
  void abort(GroupId id, const std::string& reason);
  // For a program that is about to free the buffers of its collectives.
  void abort_unfinished(const std::string& reason);
  void set_timeout(GroupId id, std::chrono::milliseconds timeout);
  // Peers mention it if they time out.
  void set_compiling(bool is_compiling);

  // The buffers must stay until finish returns or throws, or the group is aborted.
  int64_t start(GroupId id, const Collective& collective, const void* input, void* output);
  void finish(GroupId id, int64_t number, Timeout timeout = std::nullopt);
  // Waits for a moment at most, and says whether finish would now return or throw at once.
  bool finishes_soon(GroupId id, int64_t number);

  void send(GroupId id, int64_t peer, const Envelope& envelope, const void* data);
  // Takes message `number` of those that `peer` sent with the envelope's tag.
  void receive(GroupId id, int64_t peer, const Envelope& envelope, int64_t number, void* data);
  // The same without a copy. Its memory is from pjrt::allocate_block.
  Scratch take_message(GroupId id, int64_t peer, const Envelope& envelope, int64_t number);
  // Returns a peer whose message `numbers[peer]` with this tag has arrived.
  int64_t wait_for_sender(GroupId id, int64_t tag, const Dims& numbers);

  // Whether receive has nothing to wait for, since the message has come or never will.
  bool is_due(GroupId id, int64_t peer, int64_t tag, int64_t number);
  // Throws if one of these ranks is known to have left the group of all ranks.
  void check_alive(const Dims& ranks);

 private:
  using Lock = std::unique_lock<std::mutex>;

  std::shared_ptr<Member> find(GroupId id);
  void drive(Lock& lock, Member& group, const Goal& goal);
  void drain_outboxes(Lock& lock, Member& group, size_t allowed_bytes);
  bool advance_all();
  void yield(Lock& lock, Member& awaited);
  void sleep(Lock& lock);
  void wake();
  void call_background();
  void work_in_background();

  std::mutex mutex_;
  // Wakes the waiting thread for news from other hosts.
  Descriptor bell_;
  std::atomic<bool> is_waiting_ = false;
  Crowding crowding_;
  std::thread background_;
  std::condition_variable has_work_;
  bool stopping_ = false;
  std::map<GroupId, std::shared_ptr<Member>> groups_;
  GroupId last_id_ = 0;
};

}  // namespace torch_pjrt::transport
