// Carries a group's messages between hosts, and the notices by which its ranks learn of a fault.
// One thread receives from all peers, and answers them whatever the program is doing. Another keeps
// what has been sent until the wire is done with it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "transport/mailbox.h"
#include "transport/wire.h"

namespace torch_pjrt::transport {

class Messenger {
 public:
  using Clock = std::chrono::steady_clock;
  // How far a rank has come.
  struct Status {
    int64_t started = 0;
    bool is_compiling = false;
  };
  struct Abort {
    std::string reason;
    // The collectives that its sender had completed, and others may therefore complete.
    int64_t completed;
  };

  // `wake` is called on the receiving thread when there is news.
  Messenger(std::shared_ptr<Wire> wire, Dims others, std::function<void()> wake);
  ~Messenger() { stop(); }

  void send(int64_t peer, Message message);
  // The peers that have yet to confirm more than so many bytes.
  Dims peers_behind(size_t allowed_bytes) const;
  // Each with its sender.
  std::vector<std::pair<int64_t, Message>> take_arrivals();

  void set_status(Status status);
  // Asks every rank, and gives the answers that come within a second.
  std::map<int64_t, Status> call_roll();

  void announce_abort(const Abort& abort);
  std::optional<Abort> heard_abort() const;
  void say_goodbye(const Dims& peers, int64_t completed);
  // A closed connection shows only when it is used. This uses those that have been idle so long.
  void probe(const Dims& peers, Clock::duration idle);
  // Whether its connection has been closed for so long, and it may not have completed `collective`.
  bool is_gone(int64_t peer, int64_t collective, Clock::duration grace) const;

  // Gives what has been sent a second to leave, and cuts the wire.
  void stop();

 private:
  struct Notice;
  struct Parcel;
  struct Peer {
    size_t unwritten_bytes = 0;
    size_t unconfirmed_bytes = 0;
    int64_t completed = 0;
    Clock::time_point probed;
    std::optional<Clock::time_point> closed;
  };

  // The caller holds the lock.
  void post(int64_t peer, const Notice& notice, std::span<const std::byte> text = {},
            std::optional<Message> large = std::nullopt);
  void receive_all();
  void accept_message(int64_t peer, const Envelope& envelope, std::span<const std::byte> text);
  void accept_notice(int64_t peer, const Notice& notice, std::span<const std::byte> text);
  void retire_parcels();

  std::shared_ptr<Wire> wire_;
  Dims others_;
  std::function<void()> wake_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int64_t, Peer> peers_;
  std::deque<std::shared_ptr<Parcel>> parcels_;
  std::vector<std::pair<int64_t, Message>> arrivals_;
  size_t arrived_bytes_ = 0;
  Status status_;
  std::map<int64_t, Status> answers_;
  std::optional<Abort> abort_;
  bool is_stopping_ = false;
  std::thread receiver_;
  std::thread retirer_;
};

}  // namespace torch_pjrt::transport
