// Connects the ranks of a new group. Two ranks share memory if one can reach the other's Unix
// socket, which means the same host and network namespace; other hosts are reached by TCP.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>

#include "base/type.h"
#include "transport/hosts.h"
#include "transport/link.h"
#include "transport/switchboard.h"
#include "transport/wire.h"

namespace torch_pjrt::transport {

struct Membership {
  std::string name;
  int64_t rank;
  // The group's ranks as the user numbers them.
  Dims members;
  std::chrono::milliseconds timeout;
};

// A timeout that means "never" would overflow the clock.
inline std::chrono::milliseconds bounded(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout, std::chrono::years(10));
}

// How ranks that have not met reach each other.
struct Rendezvous {
  std::function<void(const std::string& key, const std::string& value)> put;
  // Empty if the key is not there.
  std::function<std::string(const std::string& key)> get;
  // Called on the `size` leaders together. The prefix is one that the store has never seen, and the
  // interface is empty unless the user chose one.
  std::function<std::shared_ptr<Wire>(const std::string& prefix, int64_t rank, int64_t size,
                                      const std::string& interface)>
      connect_wire;
  // Both are called while waiting, and may throw. The second gets the members that are waited for.
  std::function<void()> check_interrupt;
  std::function<void(const Dims&)> check_alive = [](const Dims&) {};
};

struct Connections {
  Hosts hosts;
  Links links;
  // Only in a group of several hosts, and the second only on a leader.
  std::unique_ptr<Switchboard> switchboard;
  std::shared_ptr<Wire> wire;
  // Why this rank could not share memory, if it tried and failed.
  std::string sharing_failure;
};

Connections connect(const Membership& membership, const Rendezvous& rendezvous);

}  // namespace torch_pjrt::transport
