// A relay stands in for a peer that shares no memory with this rank. It holds the far end of an
// ordinary link, and its threads carry each lane over a wire to that peer's relay. So nothing else
// in the transport knows where a peer is.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "transport/link.h"

namespace torch_pjrt::transport {

// Blocking messages to and from the other ranks of a group. Both throw if the peer is gone.
class Wire {
 public:
  virtual ~Wire() = default;
  virtual void send(int64_t peer, Lane lane, std::span<std::byte> message) = 0;
  // The message may be shorter than `space`.
  virtual void receive(int64_t peer, Lane lane, std::span<std::byte> space) = 0;
};

class Relay {
 public:
  struct Started {
    std::unique_ptr<Link> link;
    std::shared_ptr<Relay> relay;
  };
  static Started start(std::shared_ptr<Wire> wire, int64_t peer, size_t ring_bytes);

  // Sends what is left, and then tells the peer that this rank has gone.
  void close();
  // Waits until that has been done or has failed, or until `deadline`.
  void wait_closed(std::chrono::steady_clock::time_point deadline);

 private:
  Relay(std::shared_ptr<Wire> wire, int64_t peer) : wire_(std::move(wire)), peer_(peer) {}

  void send_lane(Lane lane);
  void receive_lane(Lane lane);
  void wait_until(const std::function<bool()>& ready);
  void wake();

  std::shared_ptr<Wire> wire_;
  int64_t peer_;
  std::unique_ptr<Link> far_end_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> closing_ = false;
  std::atomic<int> senders_ = 2;
  std::atomic<int> receivers_ = 2;
};

}  // namespace torch_pjrt::transport
