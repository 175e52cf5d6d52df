// What the transport needs of a network library. Calls may come from any thread, and throw once a
// connection that they need has broken. None has a timeout: the engine knows when a peer is late.
#pragma once

#include <memory>
#include <span>

#include "base/type.h"

namespace torch_pjrt::transport {

class Wire {
 public:
  // Its bytes must stay for as long as it does.
  class Transfer {
   public:
    virtual ~Transfer() = default;
    // Returns the peer.
    virtual int64_t wait() = 0;
  };
  using Pending = std::unique_ptr<Transfer>;
  static constexpr int64_t kAnyPeer = -1;

  virtual ~Wire() = default;

  // Transfers between two peers with one tag match in order. One may be shorter than its `space`.
  virtual Pending send(int64_t peer, int tag, std::span<const std::byte> bytes) = 0;
  virtual Pending receive(int64_t peer, int tag, std::span<std::byte> space) = 0;

  // The library's own collectives, in place. They block.
  virtual bool can_sum(DType dtype) const = 0;
  virtual void sum(DType dtype, std::span<std::byte> array) = 0;
  virtual void broadcast(int64_t root, std::span<std::byte> array) = 0;

  // Closes every connection, and makes all that waits throw.
  virtual void cut() = 0;
};

}  // namespace torch_pjrt::transport
