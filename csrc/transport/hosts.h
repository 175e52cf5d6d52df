// Which of a group's ranks share memory. The first rank of a host is its leader.
#pragma once

#include "base/type.h"

namespace torch_pjrt::transport {

struct Hosts {
  // Puts the next rank on this host, which may be the next one.
  void add_rank(int64_t host) {
    if (host == count()) ranks.emplace_back();
    ranks[host].push_back(std::ssize(host_of));
    host_of.push_back(host);
  }

  int64_t count() const { return std::ssize(ranks); }
  const Dims& ranks_beside(int64_t rank) const { return ranks[host_of[rank]]; }
  bool are_together(int64_t a, int64_t b) const { return host_of[a] == host_of[b]; }

  Dims leaders() const {
    Dims firsts;
    for (const Dims& own : ranks) firsts.push_back(own[0]);
    return firsts;
  }

  std::vector<Dims> ranks;
  Dims host_of;
};

}  // namespace torch_pjrt::transport
