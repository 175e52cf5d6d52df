// One rank's state in one group. The engine's lock guards it.
#pragma once

#include <limits>

#include "transport/operation.h"
#include "transport/rendezvous.h"

namespace torch_pjrt::transport {

// If absent, the group's.
using Timeout = std::optional<std::chrono::milliseconds>;

// What a thread waits for.
struct Goal {
  // Stands for the number of a goal that is no collective.
  static constexpr int64_t kMessage = std::numeric_limits<int64_t>::max();

  std::function<bool()> reached;
  // The rest describe what is in the way.
  std::function<std::string()> title;
  std::function<Dims()> needed;
  // The peers that are known not to have begun their part.
  std::function<Dims()> absent;
  std::function<int64_t()> number = [] { return kMessage; };
  bool any_peer_will_do = false;
  Timeout timeout;
};

class Member {
 public:
  using Duration = std::chrono::steady_clock::duration;
  using Roll = std::map<int64_t, RankStatus>;

  // `wake` is called on other threads, when something has come from another host.
  Member(Membership membership, Connections connections, const std::function<void()>& wake);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  // Returns the collective's number.
  int64_t start(const Collective& collective, const void* input, void* output);
  Goal completion_of(int64_t number) const;
  bool has_operations() const { return !operations_.empty(); }
  void post(int64_t peer, Message message);
  Dims peers_with_unsent(size_t allowed_bytes) const;

  // Each moves what can be moved now, and says whether anything was.
  bool advance();
  bool advance_messages();
  // It grows whenever a collective or a message moves.
  uint64_t moves() const { return moves_; }

  // Why the goal can never be reached, if so.
  std::optional<std::string> obstacle(const Goal& goal, Duration stalled);
  // Asks the kernel, and gives no time for what the peer sent last.
  Dims departed(const Dims& among);
  bool has_left(int64_t peer) { return !departed({peer}).empty(); }
  // The reason, if this rank has heard that the peer's group is aborted.
  std::optional<std::string> abort_of(int64_t peer) const;
  std::string timeout_message(const Goal& goal, const Roll& roll) const;
  std::string loss_message(int64_t peer, const std::string& title) const;
  void set_compiling(bool is_compiling);
  // Tells the neighbours which core this thread is on, and says whether a lower rank is there too.
  bool announce_core();

  // From its return on, no array of a collective is touched again.
  void fail(const std::string& reason);
  bool has_failed() const { return failure_.has_value(); }
  void check() const;
  // Takes no longer than a few seconds, and needs no lock once the engine has forgotten the group.
  void leave();

  Membership membership;
  Peers peers;

 private:
  std::optional<std::string> heard_abort() const;

  std::deque<Operation> operations_;
  RankStatus status_;
  int64_t completed_ = 0;
  uint64_t moves_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace torch_pjrt::transport
