// torch.distributed reaches a backend through the c10d ops, which have a kernel for each device.
// These hand xla tensors to whichever backend the group has for that device.
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "distributed/backend.h"

namespace torch_pjrt::distributed {
namespace {

using GroupRef = const c10::intrusive_ptr<c10d::ProcessGroup>&;
using ReduceOpRef = const c10::intrusive_ptr<c10d::ReduceOp>&;
using Work = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;
using Lists = std::vector<Tensors>;
using List = at::TensorList;
using Config = c10::Dict<std::string, c10::IValue>;
using Timeout = std::chrono::milliseconds;

c10::intrusive_ptr<c10d::Backend> backend(GroupRef group) { return group->getBackend(at::kXLA); }

// The backend's methods take references to vectors. This one lasts until the call returns.
template <typename T>
T& lvalue(T&& value) {
  return static_cast<T&>(value);
}

std::tuple<Tensors, Work> broadcast(List tensors, GroupRef group, int64_t root, int64_t root_tensor,
                                    bool async, int64_t timeout) {
  return {tensors.vec(), backend(group)->broadcast(lvalue(tensors.vec()),
                                                   {root, root_tensor, Timeout(timeout), async})};
}

std::tuple<Tensors, Work> allreduce(List tensors, GroupRef group, ReduceOpRef op,
                                    const std::optional<at::Tensor>& /*sparse_indices*/, bool async,
                                    int64_t timeout) {
  return {tensors.vec(),
          backend(group)->allreduce(lvalue(tensors.vec()), {*op, Timeout(timeout), async})};
}

Work allreduce_coalesced(List tensors, GroupRef group, ReduceOpRef op, bool async,
                         int64_t timeout) {
  return backend(group)->allreduce_coalesced(lvalue(tensors.vec()),
                                             {{*op, Timeout(timeout), async}});
}

Work reduce(List tensors, GroupRef group, ReduceOpRef op, int64_t root, int64_t root_tensor,
            bool async, int64_t timeout) {
  return backend(group)->reduce(lvalue(tensors.vec()),
                                {*op, root, root_tensor, Timeout(timeout), async});
}

std::tuple<Lists, Work> allgather(const Lists& outputs, List inputs, GroupRef group, bool async,
                                  int64_t timeout) {
  return {outputs, backend(group)->allgather(lvalue(Lists(outputs)), lvalue(inputs.vec()),
                                             {Timeout(timeout), async})};
}

std::tuple<at::Tensor, Work> allgather_base(at::Tensor& output, at::Tensor& input, GroupRef group,
                                            bool async, int64_t timeout) {
  return {output, backend(group)->_allgather_base(output, input, {Timeout(timeout), async})};
}

Work allgather_coalesced(const Lists& outputs, const List& inputs, GroupRef group, bool async) {
  return backend(group)->allgather_coalesced(lvalue(Lists(outputs)), lvalue(inputs.vec()),
                                             {.asyncOp = async});
}

Work allgather_into_tensor_coalesced(List outputs, List inputs, GroupRef group, bool async) {
  return backend(group)->allgather_into_tensor_coalesced(lvalue(outputs.vec()),
                                                         lvalue(inputs.vec()), {.asyncOp = async});
}

Work gather(const Lists& outputs, const List& inputs, GroupRef group, int64_t root, bool async,
            int64_t timeout) {
  return backend(group)->gather(lvalue(Lists(outputs)), lvalue(inputs.vec()),
                                {root, Timeout(timeout), async});
}

#if TORCH_PJRT_HAS_GATHER_SINGLE
std::tuple<at::Tensor, Work> gather_single(at::Tensor& output, at::Tensor& input, GroupRef group,
                                           int64_t root, bool async, int64_t timeout) {
  return {output, backend(group)->gather_single(output, input, {root, Timeout(timeout), async})};
}
#endif

std::tuple<Tensors, Work> scatter(const List& outputs, const Lists& inputs, GroupRef group,
                                  int64_t root, bool async, int64_t timeout) {
  return {outputs.vec(), backend(group)->scatter(lvalue(outputs.vec()), lvalue(Lists(inputs)),
                                                 {root, Timeout(timeout), async})};
}

std::tuple<Tensors, Work> reduce_scatter(const List& outputs, const Lists& inputs, GroupRef group,
                                         ReduceOpRef op, bool async, int64_t timeout) {
  return {outputs.vec(),
          backend(group)->reduce_scatter(lvalue(outputs.vec()), lvalue(Lists(inputs)),
                                         {*op, Timeout(timeout), async})};
}

std::tuple<at::Tensor, Work> reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                 GroupRef group, ReduceOpRef op, bool async,
                                                 int64_t timeout) {
  return {output,
          backend(group)->_reduce_scatter_base(output, input, {*op, Timeout(timeout), async})};
}

Work reduce_scatter_tensor_coalesced(List outputs, List inputs, GroupRef group, ReduceOpRef op,
                                     bool async, int64_t timeout) {
  return backend(group)->reduce_scatter_tensor_coalesced(
      lvalue(outputs.vec()), lvalue(inputs.vec()), {*op, Timeout(timeout), async});
}

std::tuple<Tensors, Work> alltoall(const List& outputs, const List& inputs, GroupRef group,
                                   bool async, int64_t timeout) {
  return {outputs.vec(), backend(group)->alltoall(lvalue(outputs.vec()), lvalue(inputs.vec()),
                                                  {Timeout(timeout), async})};
}

Work alltoall_base(at::Tensor& output, at::Tensor& input, GroupRef group,
                   std::vector<int64_t> output_splits, std::vector<int64_t> input_splits,
                   bool async, int64_t timeout) {
  return backend(group)->alltoall_base(output, input, output_splits, input_splits,
                                       {Timeout(timeout), async});
}

Work send(List tensors, GroupRef group, int64_t peer, int64_t tag) {
  return backend(group)->send(lvalue(tensors.vec()), static_cast<int>(peer), static_cast<int>(tag));
}

Work recv(List tensors, GroupRef group, int64_t peer, int64_t tag) {
  return backend(group)->recv(lvalue(tensors.vec()), static_cast<int>(peer), static_cast<int>(tag));
}

Work recv_any_source(List tensors, GroupRef group, int64_t tag) {
  return backend(group)->recvAnysource(lvalue(tensors.vec()), static_cast<int>(tag));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher wants the CPU's signature.
Work barrier(at::Tensor /*on_device*/, GroupRef group, const std::vector<int64_t>& device_ids,
             bool /*async*/, int64_t timeout) {
  return backend(group)->barrier({.device_ids = device_ids, .timeout = Timeout(timeout)});
}

// Newer releases of PyTorch end most of these ops with hints, of which this backend takes none.
template <auto kKernel>
struct WithConfig;

template <typename Result, typename... Arguments, Result (*kKernel)(Arguments...)>
struct WithConfig<kKernel> {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher wants the CPU's signature.
  static Result call(Arguments... arguments, std::optional<Config> config) {
    TORCH_CHECK_VALUE(!config || config->empty(), name_,
                      ": the xla backend expected no config, got '", config->begin()->key(), "'");
    return kKernel(std::forward<Arguments>(arguments)...);
  }

  static inline const char* name_ = nullptr;
};

template <auto kKernel>
void add_collective(torch::Library& library, const char* name) {
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow((std::string("c10d::") + name).c_str(), "");
  if (op.schema().arguments().back().name() == "config") {
    WithConfig<kKernel>::name_ = name;
    library.impl(name, WithConfig<kKernel>::call);
  } else {
    library.impl(name, kKernel);
  }
}

// DistributedDataParallel's statistics need a timer, but recording says nothing about running.
struct NoTimer final : c10d::Timer {
  explicit NoTimer(c10::Device /*device*/) {}
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(c10d, XLA, library) {
  c10d::TimerRegistry()->Register(
      at::kXLA, [](c10::Device device) { return std::make_unique<NoTimer>(device); });
  add_collective<broadcast>(library, "broadcast_");
  add_collective<allreduce>(library, "allreduce_");
  add_collective<allreduce_coalesced>(library, "allreduce_coalesced_");
  add_collective<reduce>(library, "reduce_");
  add_collective<allgather>(library, "allgather_");
  add_collective<allgather_base>(library, "_allgather_base_");
  add_collective<allgather_coalesced>(library, "allgather_coalesced_");
  add_collective<allgather_into_tensor_coalesced>(library, "allgather_into_tensor_coalesced_");
  add_collective<gather>(library, "gather_");
#if TORCH_PJRT_HAS_GATHER_SINGLE
  add_collective<gather_single>(library, "gather_into_tensor_");
#endif
  add_collective<scatter>(library, "scatter_");
  add_collective<reduce_scatter>(library, "reduce_scatter_");
  add_collective<reduce_scatter_base>(library, "_reduce_scatter_base_");
  add_collective<reduce_scatter_tensor_coalesced>(library, "reduce_scatter_tensor_coalesced_");
  add_collective<alltoall>(library, "alltoall_");
  add_collective<alltoall_base>(library, "alltoall_base_");
  library.impl("send", send);
  library.impl("recv_", recv);
  library.impl("recv_any_source_", recv_any_source);
  library.impl("barrier", barrier);
}

}  // namespace torch_pjrt::distributed
