// How one rank reaches the others of a group.
#pragma once

#include <map>

#include "transport/courier.h"
#include "transport/hosts.h"
#include "transport/mailbox.h"
#include "transport/messenger.h"

namespace torch_pjrt::transport {

struct Peers {
  // The ranks of this host, with this one.
  const Dims& neighbours() const { return hosts.ranks_beside(rank); }
  bool is_remote(int64_t peer) const { return !hosts.are_together(rank, peer); }
  Dims remote(Dims among) const {
    std::erase_if(among, [&](int64_t peer) { return !is_remote(peer); });
    return among;
  }
  // The leaders that this host's is wired to.
  Dims partners() const {
    return pick(hosts.leaders(), partners_of(hosts.host_of[rank], hosts.count()));
  }

  int64_t rank;
  Hosts hosts;
  Links links;
  std::map<int64_t, Mailbox> mailboxes;
  // Only in a group of several hosts, and the second only on a leader.
  std::unique_ptr<Messenger> messenger;
  std::unique_ptr<Courier> courier;
};

}  // namespace torch_pjrt::transport
