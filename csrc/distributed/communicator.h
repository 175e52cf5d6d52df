// One rank's membership of one group, in terms of tensors.
//
// With xla tensors a call records a node and returns. With CPU tensors it waits for its turn
// behind all that is recorded, and runs. Either way a group's collectives run in call order.
#pragma once

#include <ATen/core/Tensor.h>

#include <c10/util/FunctionRef.h>

#include <map>
#include <mutex>

#include "base/devices.h"
#include "base/ranks.h"
#include "distributed/route.h"
#include "ir/scalar.h"

namespace torch_pjrt::distributed {

class Communicator {
 public:
  // Blocks until every member has called it. Its xla tensors must be on the current device.
  Communicator(const transport::Membership& membership, const transport::Rendezvous& rendezvous);

  // How many members, this one included, share this rank's memory.
  int64_t local_size() const { return local_size_; }
  // Why this rank could not share memory, if it tried and failed.
  const std::string& sharing_failure() const { return sharing_failure_; }

  // The inputs, end to end, are the collective's input array, and the outputs likewise. The dtype
  // is taken from them.
  void run(transport::Collective collective, at::TensorList inputs, at::TensorList outputs);
  // Whether several such calls are much dearer than one with all their tensors.
  bool prefers_few_calls(const at::Tensor& like);
  void barrier(transport::Timeout timeout);
  // How many have been called. A compiled graph's count once, when it is captured.
  uint64_t collectives() const { return collectives_; }

  void send(const at::Tensor& tensor, int64_t peer, int64_t tag);
  // Reserves the next message from `peer` with this tag, and returns its number.
  int64_t claim(const at::Tensor& tensor, int64_t peer, int64_t tag);
  void receive(const at::Tensor& tensor, int64_t peer, int64_t tag, int64_t number);
  // Whether receiving would not have to wait, since the message has come or never will.
  bool is_due(int64_t peer, int64_t tag, int64_t number) const;
  bool is_any_due(int64_t tag);
  // Waits for a message with this tag that has not been claimed, and returns its sender.
  int64_t wait_for_sender(int64_t tag);

  void set_timeout(std::chrono::milliseconds timeout) const;
  // Runs what is recorded first, unless the user has interrupted a wait for it.
  void close();
  void abort(const std::string& reason) const;

 private:
  // Chosen when the first xla tensor comes, since it takes the plugin to tell.
  Route& route();
  // `key` and the tensors' geometries determine what `make` gives.
  void record(CacheKey key, at::TensorList inputs, at::TensorList outputs,
              std::span<const ir::Scalar> scalars,
              c10::function_ref<Nodes(Route&, const Arrays&)> make);
  void check_open() const;
  Dims next_numbers(int64_t tag);

  int device_ = current_device;
  bool is_of_threads_ = ranks_are_threads;
  int64_t size_;
  int64_t local_size_;
  std::string sharing_failure_;
  Group group_;
  std::unique_ptr<Route> route_;
  bool is_in_program_ = false;
  // Tells this group's primitives from those of any other, on any device.
  int64_t serial_;
  Cache<std::vector<ir::PrimitivePtr>> primitives_;
  std::atomic<uint64_t> collectives_ = 0;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::map<std::pair<int64_t, int64_t>, int64_t> claimed_;
};

// Only while no such rank is running.
void set_ranks_are_threads(bool are_threads);
// For the end of this rank. With `failed`, the peers are told so, and not waited for.
void close_all_groups(bool failed);

}  // namespace torch_pjrt::distributed
