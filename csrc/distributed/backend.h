// The "xla" backend of torch.distributed. It checks each call's tensors, and says which of them
// are the collective's input and output.
#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/communicator.h"

#define TORCH_PJRT_HAS_GATHER_SINGLE (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14)

namespace torch_pjrt::distributed {

class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  Backend(const transport::Membership& membership, const transport::Rendezvous& rendezvous);

  int64_t local_size() const { return communicator_->local_size(); }
  std::string sharing_failure() const { return communicator_->sharing_failure(); }

  // NOLINTBEGIN(readability-identifier-naming): these are PyTorch's names.
  const std::string getBackendName() const override { return "xla"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  // Every rank counts from zero.
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return communicator_->collectives(); }
  // Calls are coalesced anyway, into the program.
  void startCoalescing() override {}
  WorkPtr endCoalescing() override;
  void shutdown() override { communicator_->close(); }
  void abort() override { communicator_->abort("abort() was called"); }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#if TORCH_PJRT_HAS_GATHER_SINGLE
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override;
#endif
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Dims& output_splits,
                        Dims& input_splits, const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  // NOLINTEND(readability-identifier-naming)

 private:
  void check_rank(const char* call, int64_t rank) const;
  // The sizes of a list with a tensor for each rank, of which this rank's must be like `own`.
  Dims shares_of(const char* call, const Tensors& list, const at::Tensor& own) const;
  Dims even_shares(const char* call, const at::Tensor& whole, const at::Tensor& share) const;
  Dims split_shares(const at::Tensor& tensor, const Dims& splits) const;
  void run_reduction(transport::Collective collective, const c10d::ReduceOp& op,
                     at::TensorList inputs, at::TensorList outputs);

  // Shared with the receives that have not been waited for.
  std::shared_ptr<Communicator> communicator_;
  c10::intrusive_ptr<Options> options_;
};

using GlooFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>&, int64_t rank, int64_t size,
    const std::string& interface)>;

// PyTorch ships no Gloo headers, so Python makes the Gloo backend if other hosts call for one.
transport::Rendezvous rendezvous_at(const c10::intrusive_ptr<c10d::Store>& store,
                                    GlooFactory make_gloo, std::function<void()> check_interrupt);

// For a plugin whose processes have to find each other.
pjrt::KeyValueStore key_values_at(const c10::intrusive_ptr<c10d::Store>& store);

}  // namespace torch_pjrt::distributed
