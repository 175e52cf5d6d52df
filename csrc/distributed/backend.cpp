#include "distributed/backend.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "distributed/work.h"

namespace torch_pjrt::distributed {
namespace {

using c10d::OpType;
using transport::Kind;
using transport::Reduction;
using WorkPtr = Backend::WorkPtr;
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
using PreMulSumSupplement = c10d::NCCLPreMulSumSupplement;
#else
using c10d::PreMulSumSupplement;
#endif

template <typename Item>
Item& only(const char* call, std::vector<Item>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, call, ": expected one tensor or list, got ", items.size());
  return items[0];
}

void check_count(const char* call, const char* what, size_t expected, size_t count) {
  TORCH_CHECK_VALUE(count == expected, call, ": expected ", expected, " ", what, ", got ", count);
}

Dims sizes_of(const Backend::Tensors& tensors) {
  Dims counts;
  for (const at::Tensor& tensor : tensors) counts.push_back(tensor.numel());
  return counts;
}

Backend::Tensors flattened(const Backend::Lists& lists) {
  Backend::Tensors all;
  for (const Backend::Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

at::Tensor premultiplied(const at::Tensor& input, const c10d::ReduceOp& op) {
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const auto* factor = dynamic_cast<const PreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(factor != nullptr, "ReduceOp.PREMUL_SUM needs a factor");
  TORCH_CHECK_VALUE(input.is_floating_point() || input.is_complex(),
                    "ReduceOp.PREMUL_SUM expected a floating-point tensor, got ", input.dtype());
  if (!factor->tensor_factor.defined()) return input * factor->double_factor;
  return input * factor->tensor_factor.reshape({}).to(input.options());
}

}  // namespace

Backend::Backend(const transport::Membership& membership, const transport::Rendezvous& rendezvous)
    : c10d::Backend(static_cast<int>(membership.rank), static_cast<int>(membership.members.size())),
      communicator_(std::make_shared<Communicator>(membership, rendezvous)),
      options_(c10::make_intrusive<Options>("xla", membership.timeout)) {}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  communicator_->set_timeout(transport::bounded(timeout));
}

void Backend::check_rank(const char* call, int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, call, ": expected a rank from 0 to ", size_ - 1,
                    ", got ", rank);
}

Dims Backend::shares_of(const char* call, const Tensors& list, const at::Tensor& own) const {
  check_count(call, "tensors, one for each rank", size_, list.size());
  check_count(call, "elements in this rank's entry of the list", own.numel(), list[rank_].numel());
  return sizes_of(list);
}

Dims Backend::even_shares(const char* call, const at::Tensor& whole,
                          const at::Tensor& share) const {
  TORCH_CHECK_VALUE(whole.numel() == share.numel() * size_, call, ": expected a tensor of ", size_,
                    " times ", share.numel(), " elements, got one of sizes ", whole.sizes());
  return Dims(size_, share.numel());
}

Dims Backend::split_shares(const at::Tensor& tensor, const Dims& splits) const {
  TORCH_CHECK_VALUE(tensor.dim() > 0,
                    "all_to_all_single: expected tensors with a dimension to split");
  const int64_t rows = tensor.size(0);
  Dims shares = splits.empty() ? Dims(size_, rows / size_) : splits;
  check_count("all_to_all_single", "split sizes", size_, shares.size());
  TORCH_CHECK_VALUE(
      std::reduce(shares.begin(), shares.end()) == rows && std::ranges::min(shares) >= 0,
      "all_to_all_single: cannot split ", rows, " rows into ", c10::IntArrayRef(shares));
  for (int64_t& share : shares) share *= c10::multiply_integers(tensor.sizes().slice(1));
  return shares;
}

void Backend::run_reduction(transport::Collective collective, const c10d::ReduceOp& op,
                            at::TensorList inputs, at::TensorList outputs) {
  // In the order of c10d::ReduceOp::RedOpType.
  static constexpr std::array kReductions = {
      Reduction::kSum, Reduction::kAverage, Reduction::kProduct, Reduction::kMin, Reduction::kMax,
      Reduction::kAnd, Reduction::kOr,      Reduction::kXor,     Reduction::kSum};
  TORCH_CHECK_VALUE(op.op_ < kReductions.size(), name_of(collective.kind),
                    ": expected one of ReduceOp's values, got ", static_cast<int>(op.op_));
  collective.reduction = kReductions.at(op.op_);
  Tensors operands = inputs.vec();
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    for (at::Tensor& operand : operands) operand = premultiplied(operand, op);
  }
  communicator_->run(std::move(collective), operands, outputs);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor& tensor = only("broadcast", tensors);
  check_rank("broadcast", options.rootRank);
  const bool sends = options.rootRank == rank_;
  communicator_->run(
      {.kind = Kind::kBroadcast, .root = options.rootRank, .counts = {tensor.numel()}},
      sends ? tensors : Tensors(), sends ? Tensors() : tensors);
  return finished_work(OpType::BROADCAST, tensors);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  only("all_reduce", tensors);
  return allreduce_coalesced(tensors, {options});
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  constexpr int64_t kMostJoined = int64_t{1} << 24;
  for (at::TensorList rest = tensors; !rest.empty();) {
    const bool joins = rest.size() > 1 && communicator_->prefers_few_calls(rest[0]);
    size_t taken = 1;
    int64_t count = rest[0].numel();
    while (joins && taken < rest.size() && rest[taken].dtype() == rest[0].dtype() &&
           count + rest[taken].numel() <= kMostJoined) {
      count += rest[taken++].numel();
    }
    const at::TensorList some = rest.slice(0, taken);
    run_reduction({.kind = Kind::kAllReduce, .counts = {count}}, options.reduceOp, some, some);
    rest = rest.slice(taken);
  }
  return finished_work(OpType::ALLREDUCE, tensors);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const at::Tensor& tensor = only("reduce", tensors);
  check_rank("reduce", options.rootRank);
  run_reduction({.kind = Kind::kReduce, .root = options.rootRank, .counts = {tensor.numel()}},
                options.reduceOp, tensors, options.rootRank == rank_ ? tensors : Tensors());
  return finished_work(OpType::REDUCE, tensors);
}

WorkPtr Backend::allgather(Lists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& /*options*/) {
  const Tensors& list = only("all_gather", outputs);
  communicator_->run({.kind = Kind::kAllGather,
                      .counts = shares_of("all_gather", list, only("all_gather", inputs))},
                     inputs, list);
  return finished_work(OpType::ALLGATHER, list);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& /*options*/) {
  communicator_->run({.kind = Kind::kAllGather, .counts = even_shares("all_gather", output, input)},
                     input, output);
  return finished_work(OpType::_ALLGATHER_BASE, {output});
}

WorkPtr Backend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  check_count("all_gather_coalesced", "lists, one for each rank", size_, outputs.size());
  for (const Tensors& list : outputs) {
    check_count("all_gather_coalesced", "tensors in each list", inputs.size(), list.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    Lists column(1);
    for (const Tensors& list : outputs) column[0].push_back(list[i]);
    Tensors input = {inputs[i]};
    allgather(column, input, options);
  }
  return finished_work(OpType::ALLGATHER_COALESCED, flattened(outputs));
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  check_count("all_gather", "outputs", inputs.size(), outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) _allgather_base(outputs[i], inputs[i], options);
  return finished_work(OpType::COALESCED, outputs);
}

WorkPtr Backend::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const at::Tensor& input = only("gather", inputs);
  check_rank("gather", options.rootRank);
  const bool is_root = options.rootRank == rank_;
  const Tensors list = is_root ? only("gather", outputs) : Tensors();
  const Dims shares = is_root ? shares_of("gather", list, input) : Dims(size_, input.numel());
  communicator_->run({.kind = Kind::kGather, .root = options.rootRank, .counts = shares}, inputs,
                     list);
  return finished_work(OpType::GATHER, list);
}

#if TORCH_PJRT_HAS_GATHER_SINGLE
WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& options) {
  check_rank("gather", options.rootRank);
  const bool is_root = options.rootRank == rank_;
  const Tensors written = is_root ? Tensors{output} : Tensors();
  const Dims shares = is_root ? even_shares("gather", output, input) : Dims(size_, input.numel());
  communicator_->run({.kind = Kind::kGather, .root = options.rootRank, .counts = shares}, input,
                     written);
  return finished_work(OpType::GATHER, written);
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  const at::Tensor& output = only("scatter", outputs);
  check_rank("scatter", options.rootRank);
  const bool is_root = options.rootRank == rank_;
  const Tensors list = is_root ? only("scatter", inputs) : Tensors();
  const Dims shares = is_root ? shares_of("scatter", list, output) : Dims(size_, output.numel());
  communicator_->run({.kind = Kind::kScatter, .root = options.rootRank, .counts = shares}, list,
                     outputs);
  return finished_work(OpType::SCATTER, outputs);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  const Tensors& list = only("reduce_scatter", inputs);
  const Dims shares = shares_of("reduce_scatter", list, only("reduce_scatter", outputs));
  run_reduction({.kind = Kind::kReduceScatter, .counts = shares}, options.reduceOp, list, outputs);
  return finished_work(OpType::REDUCE_SCATTER, outputs);
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  run_reduction(
      {.kind = Kind::kReduceScatter, .counts = even_shares("reduce_scatter", input, output)},
      options.reduceOp, input, output);
  return finished_work(OpType::_REDUCE_SCATTER_BASE, {output});
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  check_count("reduce_scatter", "outputs", inputs.size(), outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) _reduce_scatter_base(outputs[i], inputs[i], options);
  return finished_work(OpType::COALESCED, outputs);
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, Dims& output_splits,
                               Dims& input_splits, const c10d::AllToAllOptions& /*options*/) {
  const Dims sent = split_shares(input, input_splits);
  const Dims received = split_shares(output, output_splits);
  check_count("all_to_all_single", "elements from this rank to itself", sent[rank_],
              received[rank_]);
  communicator_->run({.kind = Kind::kAllToAll, .counts = sent, .received_counts = received}, input,
                     output);
  return finished_work(OpType::ALLTOALL_BASE, {output});
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs,
                          const c10d::AllToAllOptions& /*options*/) {
  check_count("all_to_all", "tensors, one for each rank", size_, inputs.size());
  communicator_->run({.kind = Kind::kAllToAll,
                      .counts = sizes_of(inputs),
                      .received_counts = shares_of("all_to_all", outputs, inputs[rank_])},
                     inputs, outputs);
  return finished_work(OpType::ALLTOALL, outputs);
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  check_rank("send", peer);
  communicator_->send(only("send", tensors), peer, tag);
  return finished_work(OpType::SEND, tensors);
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  check_rank("recv", peer);
  const at::Tensor tensor = only("recv", tensors);
  const int64_t number = communicator_->claim(tensor, peer, tag);
  return receiving_work(
      tensors,
      [=, communicator = communicator_] {
        communicator->receive(tensor, peer, tag, number);
        return peer;
      },
      [=, communicator = communicator_] { return communicator->is_due(peer, tag, number); });
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return receiving_work(
      tensors,
      [tag, tensor = only("recv", tensors), communicator = communicator_] {
        const int64_t peer = communicator->wait_for_sender(tag);
        communicator->receive(tensor, peer, tag, communicator->claim(tensor, peer, tag));
        return peer;
      },
      [tag, communicator = communicator_] { return communicator->is_any_due(tag); });
}

WorkPtr Backend::endCoalescing() { return finished_work(OpType::COALESCED, {}); }

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  const bool has_timeout = options.timeout != c10d::kUnsetTimeout;
  communicator_->barrier(has_timeout ? std::optional(transport::bounded(options.timeout))
                                     : std::nullopt);
  return finished_work(OpType::BARRIER, {});
}

}  // namespace torch_pjrt::distributed
