// The engine moves the bytes of all of a rank's groups.
//
// Starting never blocks. Waiting drives everything that has been started, in every group, so ranks
// may use groups in different orders. Collectives move only inside these calls, as their buffers
// belong to a running program; messages also move on a background thread. One thread waits at a
// time; the other methods may be called from any.
//
// The first failure in a group aborts it for good, on every rank, with the same message.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "transport/mailbox.h"
#include "transport/operation.h"
#include "transport/rendezvous.h"

namespace torch_pjrt::transport {

using GroupId = int64_t;
// If absent, the group's.
using Timeout = std::optional<std::chrono::milliseconds>;
// The name of the group of all ranks, which ends only when a rank does.
constexpr std::string_view kDefaultGroup = "default";

class Engine {
 public:
  ~Engine();

  GroupId add(Membership membership, Connections connections);
  std::vector<GroupId> groups();
  // Delivers the messages that are still unsent, and leaves the group.
  void close(GroupId id);
  void abort(GroupId id, const std::string& reason);
  void set_timeout(GroupId id, std::chrono::milliseconds timeout);

  // The buffers must stay until finish returns or throws, or the group is aborted.
  int64_t start(GroupId id, const Collective& collective, const void* input, void* output);
  void finish(GroupId id, int64_t number, Timeout timeout = std::nullopt);

  void send(GroupId id, int64_t peer, const Envelope& envelope, const void* data);
  // Takes message `number` of those that `peer` sent with the envelope's tag.
  void receive(GroupId id, int64_t peer, const Envelope& envelope, int64_t number, void* data);
  // Returns a peer whose message `numbers[peer]` with this tag has arrived.
  int64_t wait_for_sender(GroupId id, int64_t tag, const Dims& numbers);

  // Whether receive would return or throw without waiting.
  bool is_due(GroupId id, int64_t peer, int64_t tag, int64_t number);
  // Throws if one of these ranks is known to have left the group of all ranks.
  void check_alive(const Dims& ranks);

 private:
  struct Group;
  using Lock = std::unique_lock<std::mutex>;
  struct Goal {
    std::function<bool()> reached;
    // The rest describe what is in the way.
    std::function<std::string()> title;
    std::function<Dims()> needed;
    std::function<Dims()> absent;
    bool any_peer_will_do = false;
    Timeout timeout;
  };

  std::shared_ptr<Group> find(GroupId id);
  void drive(Lock& lock, Group& group, const Goal& goal);
  void drain_outboxes(Lock& lock, Group& group, size_t allowed_bytes);
  bool advance_all();
  void sleep(Lock& lock);
  void send_in_background();

  std::mutex mutex_;
  std::map<GroupId, std::shared_ptr<Group>> groups_;
  GroupId last_id_ = 0;
  bool is_waiting_ = false;
  std::thread postman_;
  std::condition_variable has_mail_;
  bool stopping_ = false;
};

}  // namespace torch_pjrt::transport
