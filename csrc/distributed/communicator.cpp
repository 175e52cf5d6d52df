#include "distributed/communicator.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <array>

#include "base/process.h"
#include "base/timeline.h"
#include "device/lowered_op.h"
#include "device/tensor.h"
#include "distributed/nodes.h"
#include "graph/capture.h"
#include "graph/runtime.h"
#include "transport/reduction.h"

namespace torch_pjrt::distributed {
namespace {

using transport::Collective;

// The tensors of one call, as a node's operands and results.
struct Recording {
  Recording(at::TensorList inputs, at::TensorList outputs) {
    for (const at::Tensor& input : inputs) {
      resolved.push_back(input.resolve_conj().resolve_neg());
      add(resolved.back(), arrays.operands, operands);
    }
    for (const at::Tensor& output : outputs) add(output, arrays.results, results);
  }

  static void add(const at::Tensor& tensor, std::vector<graph::Geometry>& geometries,
                  std::vector<graph::Place>& places) {
    if (tensor.numel() == 0) return;
    geometries.push_back(device::geometry_of(tensor));
    places.push_back(device::place_of(tensor, geometries.back()));
  }

  std::vector<at::Tensor> resolved;
  Arrays arrays;
  std::vector<graph::Place> operands;
  std::vector<graph::Place> results;
};

// Returns a tensor of the call, after checking that the others are like it.
const at::Tensor& check_tensors(const char* call, at::TensorList inputs, at::TensorList outputs) {
  const at::Tensor& first = inputs.empty() ? outputs.at(0) : inputs[0];
  for (at::TensorList list : {inputs, outputs}) {
    for (const at::Tensor& tensor : list) {
      TORCH_CHECK_VALUE((tensor.is_xla() || tensor.is_cpu()) && tensor.layout() == at::kStrided,
                        call, ": expected dense xla or CPU tensors, got a ", tensor.layout(),
                        " one on ", tensor.device());
      TORCH_CHECK_VALUE(tensor.device() == first.device() && tensor.dtype() == first.dtype(), call,
                        ": expected tensors of one device and dtype, got ", first.toString(),
                        " and ", tensor.toString());
    }
  }
  for (const at::Tensor& output : outputs) {
    TORCH_CHECK_VALUE(!output.is_conj() && !output.is_neg() &&
                          at::has_internal_overlap(output) != at::MemOverlap::Yes,
                      call, ": cannot write to an expanded or lazily conjugated tensor");
  }
  return first;
}

// A private copy, since a task on the launcher outlives an interrupted wait, and must not be the
// one to free a tensor that Python knows.
at::Tensor joined_on_host(at::TensorList parts, const at::Tensor& like, bool with_data) {
  int64_t count = 0;
  for (const at::Tensor& part : parts) count += part.numel();
  at::Tensor whole = at::empty({count}, like.options());
  int64_t start = 0;
  for (const at::Tensor& part : with_data ? parts : at::TensorList()) {
    whole.narrow(0, start, part.numel()).view(part.sizes()).copy_(part);
    start += part.numel();
  }
  return whole;
}

void split_on_host(const at::Tensor& whole, at::TensorList parts) {
  int64_t start = 0;
  for (const at::Tensor& part : parts) {
    part.copy_(whole.narrow(0, start, part.numel()).view(part.sizes()));
    start += part.numel();
  }
}

void run_in_order(std::function<void()> task) {
  try {
    graph::Runtime::get().run_in_order(std::move(task));
  } catch (const transport::Error& error) {
    TORCH_CHECK_WITH(DistBackendError, false, error.what());
  }
}

void run_now(transport::GroupId group, const Collective& collective, const void* input,
             void* output) {
  const ScopedSpan span(Row::kCollectives, "wait for ", name_of(collective.kind));
  engine().finish(group, engine().start(group, collective, input, output));
}

transport::Envelope envelope_of(const at::Tensor& tensor, int64_t tag) {
  return {tag, device::to_dtype(tensor.scalar_type()), tensor.numel()};
}

void count_call(transport::Kind kind) {
  static constexpr std::array kNames = {"Barrier",   "AllReduce",     "Reduce",
                                        "Broadcast", "AllGather",     "Gather",
                                        "Scatter",   "ReduceScatter", "AllToAll"};
  ++graph::counter(std::string("xla::") + kNames.at(static_cast<size_t>(kind)));
  if (graph::Capture::current() == nullptr) return;
  // In a compiled graph PyTorch/XLA counts them as the functional ops.
  using transport::Kind;
  if (kind == Kind::kAllReduce) ++graph::counter("xla::all_reduce");
  if (kind == Kind::kAllGather) ++graph::counter("xla::all_gather_into_tensor");
  if (kind == Kind::kReduceScatter) ++graph::counter("xla::reduce_scatter_tensor");
  if (kind == Kind::kAllToAll) ++graph::counter("xla::all_to_all_single");
}

void abort_all_groups(const std::string& reason) {
  for (transport::GroupId group : engine().groups()) engine().abort(group, reason);
}

void close_group(transport::GroupId group) {
  graph::invalidate_captures();
  graph::Runtime* runtime = graph::Runtime::if_running();
  if (runtime == nullptr) return engine().close(group);
  if (runtime->is_stuck_since_interrupt()) abort_all_groups("it was interrupted");
  run_in_order([group] { engine().close(group); });
}

}  // namespace

Communicator::Communicator(const transport::Membership& membership,
                           const transport::Meeting& meeting)
    : rank_(membership.rank), size_(std::ssize(membership.members)) {
  watch_for_forks();  // A child that closed the group would close it for this process too.
  transport::Meeting watchful = meeting;
  watchful.check_interrupt = [&] {
    meeting.check_interrupt();
    engine().check_alive(membership.members);
  };
  transport::Connections connections = connect(membership, watchful);
  local_size_ = size_ - std::ssize(connections.relays);
  sharing_failure_ = connections.sharing_failure;
  group_ = engine().add(membership, std::move(connections));
}

void Communicator::run(Collective collective, at::TensorList inputs, at::TensorList outputs) {
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const char* call = name_of(collective.kind);
  const at::Tensor& like = check_tensors(call, inputs, outputs);
  collective.dtype = device::to_dtype(like.scalar_type());
  TORCH_CHECK_VALUE(can_reduce(collective.reduction, collective.dtype), call, ": ReduceOp.",
                    name_of(collective.reduction), " is not defined for ",
                    name_of(collective.dtype));
  check_open();
  if (like.is_xla()) {
    Recording node(inputs, outputs);
    device::record_node(collective_template(group_, rank_, collective, std::move(node.arrays)),
                        node.operands, {}, node.results);
    count_call(collective.kind);
    return;
  }
  const at::Tensor input = joined_on_host(inputs, like, true);
  const at::Tensor output =
      collective.is_in_place(rank_) ? input : joined_on_host(outputs, like, false);
  run_in_order([group = group_, collective, input, output] {
    run_now(group, collective, input.data_ptr(), output.data_ptr());
  });
  split_on_host(output, outputs);
}

void Communicator::barrier() {
  graph::Runtime::get().cut(graph::Cause::here(graph::Cause::kPeers, "a barrier was called"));
  run_in_order([group = group_] { run_now(group, Collective{}, nullptr, nullptr); });
}

void Communicator::send(const at::Tensor& tensor, int64_t peer, int64_t tag) {
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const transport::Envelope envelope = envelope_of(check_tensors("send", tensor, {}), tag);
  check_open();
  if (tensor.is_xla()) {
    Recording node(tensor, {});
    const std::array scalars = {graph::Scalar{.bits = tag}};
    device::record_node(send_template(group_, peer, envelope.dtype, std::move(node.arrays)),
                        node.operands, scalars, {});
    return;
  }
  run_in_order([=, group = group_, data = joined_on_host(tensor, tensor, true)] {
    engine().send(group, peer, envelope, data.data_ptr());
  });
}

int64_t Communicator::claim(const at::Tensor& tensor, int64_t peer, int64_t tag) {
  envelope_of(check_tensors("recv", {}, tensor), tag);
  graph::Capture::refuse("receive a message");
  std::scoped_lock lock(mutex_);
  return claimed_[{peer, tag}]++;
}

void Communicator::receive(const at::Tensor& tensor, int64_t peer, int64_t tag, int64_t number) {
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const transport::Envelope envelope = envelope_of(check_tensors("recv", {}, tensor), tag);
  check_open();
  if (tensor.is_xla()) {
    Recording node({}, tensor);
    const std::array scalars = {graph::Scalar{.bits = tag},
                                graph::Scalar{.bits = number, .moves = true}};
    device::record_node(receive_template(group_, peer, envelope.dtype, std::move(node.arrays)), {},
                        scalars, node.results);
    return;
  }
  const at::Tensor data = joined_on_host(tensor, tensor, false);
  run_in_order(
      [=, group = group_] { engine().receive(group, peer, envelope, number, data.data_ptr()); });
  split_on_host(data, tensor);
}

Dims Communicator::next_numbers(int64_t tag) {
  std::scoped_lock lock(mutex_);
  Dims numbers;
  for (int64_t peer = 0; peer < size_; ++peer) numbers.push_back(claimed_[{peer, tag}]);
  return numbers;
}

bool Communicator::is_due(int64_t peer, int64_t tag, int64_t number) const {
  graph::Runtime::get().cut_if_effects_pending();  // The peer may be waiting for this rank first.
  return engine().is_due(group_, peer, tag, number);
}

bool Communicator::is_any_due(int64_t tag) {
  const Dims numbers = next_numbers(tag);
  return std::ranges::any_of(other_axes(size_, {rank_}),
                             [&](int64_t peer) { return is_due(peer, tag, numbers[peer]); });
}

int64_t Communicator::wait_for_sender(int64_t tag) {
  const Dims numbers = next_numbers(tag);
  const auto sender = std::make_shared<int64_t>();
  run_in_order([=, group = group_] { *sender = engine().wait_for_sender(group, tag, numbers); });
  return *sender;
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) const {
  engine().set_timeout(group_, timeout);
}

void Communicator::check_open() const {
  TORCH_CHECK_WITH(DistBackendError, !closed_, "this xla process group has been destroyed");
}

void Communicator::close() {
  if (!closed_.exchange(true) && !is_forked_child()) close_group(group_);
}

void Communicator::abort(const std::string& reason) const { engine().abort(group_, reason); }

void close_all_groups(bool failed) {
  if (is_forked_child()) return;
  if (failed) abort_all_groups("it ended with an exception");
  std::exception_ptr first_error;
  for (transport::GroupId group : engine().groups()) {
    try {
      close_group(group);
    } catch (const c10::Error&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace torch_pjrt::distributed
