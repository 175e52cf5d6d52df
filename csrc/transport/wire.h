// What the hosts' leaders need of a network library. Calls throw once a connection that they need
// has broken. None has a timeout: the engine knows when a peer is late.
#pragma once

#include <memory>
#include <set>
#include <span>

#include "base/type.h"

namespace torch_pjrt::transport {

// A host is wired only to those that are a power of two away, in either direction around the ring.
// They are in ascending order.
inline Dims partners_of(int64_t host, int64_t hosts) {
  std::set<int64_t> partners;
  for (int64_t distance = 1; distance < hosts; distance *= 2)
    partners.insert({(host + distance) % hosts, (host - distance + hosts) % hosts});
  return {partners.begin(), partners.end()};
}

class Wire {
 public:
  // Its bytes must stay for as long as it does.
  class Transfer {
   public:
    virtual ~Transfer() = default;
    virtual void wait() = 0;
  };
  using Pending = std::unique_ptr<Transfer>;

  virtual ~Wire() = default;

  // Transfers between two partners match in order. One may be shorter than its `space`.
  virtual Pending send(int64_t partner, std::span<const std::byte> bytes) = 0;
  virtual Pending receive(int64_t partner, std::span<std::byte> space) = 0;

  // The library's own collectives, in place. They block.
  virtual bool can_sum(DType dtype) const = 0;
  virtual void sum(DType dtype, std::span<std::byte> array) = 0;
  virtual void broadcast(int64_t root, std::span<std::byte> array) = 0;

  // Closes every connection, and makes all that waits throw. Any thread may call it.
  virtual void cut() = 0;
};

}  // namespace torch_pjrt::transport
