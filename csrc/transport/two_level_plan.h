// The steps of a collective among several hosts. A host's ranks bring their data to its leader,
// the leaders meet, and each hands the result back. So an array crosses the network once for each
// host. Gather, scatter and all-to-all have nothing to combine, and their data goes as messages.
#pragma once

#include "transport/meeting.h"
#include "transport/operation.h"

namespace torch_pjrt::transport {

class TwoLevelPlan {
 public:
  explicit TwoLevelPlan(Operation& operation);
  void write();

 private:
  using Agenda = std::function<void(Meeting&)>;

  void plan_reduction();
  void plan_all_gather();
  void plan_broadcast();
  void plan_messages();
  // Reduces the host's inputs on its leader, where it returns the result.
  std::span<const std::byte> reduce_on_host(const Reducer& reducer, std::byte* place);
  // Ends, on every rank, once the leaders have found that all ranks agree.
  void meet(Agenda agenda);
  // From the leader to the neighbours that lack it.
  void hand_back(std::span<std::byte> array, int64_t except = -1);
  std::span<std::byte> scratch(size_t bytes);

  Operation& operation_;
  const Collective& collective_;
  Peers& peers_;
  size_t ranks_;
  int64_t elements_;
  int64_t leader_;
  bool is_leader_;
};

}  // namespace torch_pjrt::transport
