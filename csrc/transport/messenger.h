// Carries a group's messages between hosts, and the notices by which its ranks learn of a fault.
// Its thread answers the peers whatever the program is doing.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "transport/switchboard.h"

namespace torch_pjrt::transport {

class Messenger {
 public:
  using Clock = std::chrono::steady_clock;
  struct Abort {
    std::string reason;
    // The collectives that its sender had completed, and others may therefore complete.
    int64_t completed;
  };

  // `wake` is called on that thread when there is news. `shown_rank` is this one for the user.
  Messenger(std::unique_ptr<Switchboard> switchboard, int64_t shown_rank, Dims others,
            std::function<void()> wake);
  ~Messenger() { stop(); }

  void send(int64_t peer, Message message);
  // The peers that have yet to confirm more than so many bytes.
  Dims peers_behind(size_t allowed_bytes) const;
  // Each with its sender.
  std::vector<std::pair<int64_t, Message>> take_arrivals();

  void set_status(RankStatus status);
  // Asks every rank, and gives the answers that come within a second.
  std::map<int64_t, RankStatus> call_roll();

  void announce_abort(const Abort& abort);
  std::optional<Abort> heard_abort() const;
  void say_goodbye(const Dims& peers, int64_t completed);
  // Keeps a line to each, which shows that the peer is gone even if its address goes with it.
  void watch(const Dims& peers);
  // Calls those that have not been called for a while, or for longer if they are many.
  void probe(const Dims& peers, Clock::duration idle);
  // Whether it has been gone for so long, and it may not have completed `collective`.
  bool is_gone(int64_t peer, int64_t collective, Clock::duration grace) const;

  // Gives what has been sent a second to arrive, and closes every connection.
  void stop();

 private:
  struct Peer {
    size_t unconfirmed_bytes = 0;
    int64_t completed = 0;
    bool is_watched = false;
    Clock::time_point probed;
    std::optional<Clock::time_point> closed;
  };

  // For these two, the caller holds the lock.
  void post(int64_t peer, Frame frame);
  void accept(Frame frame);
  void serve(Switchboard& switchboard);

  Dims others_;
  std::function<void()> wake_;
  Descriptor bell_;
  mutable std::mutex mutex_;
  std::condition_variable answered_;
  std::map<int64_t, Peer> peers_;
  std::vector<std::pair<int64_t, Frame>> outbox_;
  std::vector<std::pair<int64_t, Message>> arrivals_;
  size_t arrived_bytes_ = 0;
  RankStatus status_;
  std::map<int64_t, RankStatus> answers_;
  std::optional<Abort> abort_;
  std::optional<Clock::time_point> stop_by_;
  std::thread thread_;
};

}  // namespace torch_pjrt::transport
