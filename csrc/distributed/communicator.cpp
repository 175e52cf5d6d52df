#include "distributed/communicator.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <array>
#include <forward_list>
#include <set>

#include "base/process.h"
#include "base/text.h"
#include "compile/executables.h"
#include "dispatch/lowered_op.h"
#include "pjrt/ffi.h"
#include "runtime/runtime.h"
#include "tensor/errors.h"
#include "tensor/tensor.h"
#include "trace/capture.h"
#include "transport/reduction.h"

namespace torch_pjrt::distributed {
namespace {

using transport::Collective;

// The device of a rank that is a thread and has failed, or -1. No closed socket tells of that
// before the first group.
std::atomic<int> failed_device = -1;
std::atomic<int64_t> communicators_made = 0;

// Growing a key a word at a time takes longer than looking it up.
constexpr size_t kUsualKeyLength = 48;

enum Call : uint8_t { kCollective, kSend, kReceive };

// The tensors of one call, as a node's operands and results.
struct CallTensors {
  CallTensors(at::TensorList inputs, at::TensorList outputs) {
    for (const at::Tensor& input : inputs) {
      resolved.push_back(input.resolve_conj().resolve_neg());
      add(resolved.back(), arrays.operands, operands);
    }
    for (const at::Tensor& output : outputs) add(output, arrays.results, results);
  }

  static void add(const at::Tensor& tensor, std::vector<ir::Geometry>& geometries,
                  std::vector<trace::Place>& places) {
    if (tensor.numel() == 0) return;
    geometries.push_back(tensor::geometry_of(tensor));
    places.push_back(tensor::place_of(tensor, geometries.back()));
  }

  std::vector<at::Tensor> resolved;
  Arrays arrays;
  std::vector<trace::Place> operands;
  std::vector<trace::Place> results;
};

void record_nodes(const std::vector<ir::PrimitivePtr>& nodes, const CallTensors& call,
                  std::span<const ir::Scalar> scalars) {
  std::forward_list<trace::Storage> between;
  std::vector<trace::Place> operands = call.operands;
  for (const ir::PrimitivePtr& node : nodes) {
    const auto own = node->has_effect() ? scalars : std::span<const ir::Scalar>();
    const bool gives_results = node == nodes.back() && !call.results.empty();
    trace::Tape& tape = runtime::Runtime::get().tape();
    std::vector<trace::Place> results = gives_results ? call.results : std::vector<trace::Place>();
    if (!gives_results && !node->results.empty()) {
      results.push_back({&between.emplace_front(node->results[0].extent, tape), 0});
    }
    if (node == nodes.back()) return dispatch::record_node(node, operands, own, results);
    tape.record(node, operands, own, results);
    operands = results;
  }
}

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
    runtime::Runtime::get().run_in_order(std::move(task));
  } catch (const transport::Error& error) {
    TORCH_CHECK_WITH(DistBackendError, false, error.what());
  }
}

transport::Envelope envelope_of(const at::Tensor& tensor, int64_t tag) {
  return {tag, tensor::to_dtype(tensor.scalar_type()), tensor.numel()};
}

void count_call(transport::Kind kind) {
  static const std::array counters = {
      &counter("xla::Barrier"),   &counter("xla::AllReduce"),     &counter("xla::Reduce"),
      &counter("xla::Broadcast"), &counter("xla::AllGather"),     &counter("xla::Gather"),
      &counter("xla::Scatter"),   &counter("xla::ReduceScatter"), &counter("xla::AllToAll")};
  ++*counters.at(static_cast<size_t>(kind));
  if (trace::Capture::current() == nullptr) return;
  // In a compiled graph PyTorch/XLA counts them as the functional ops.
  using transport::Kind;
  if (kind == Kind::kAllReduce) ++counter("xla::all_reduce");
  if (kind == Kind::kAllGather) ++counter("xla::all_gather_into_tensor");
  if (kind == Kind::kReduceScatter) ++counter("xla::reduce_scatter_tensor");
  if (kind == Kind::kAllToAll) ++counter("xla::all_to_all_single");
}

// These two work on the current device.
void abort_all_groups(const std::string& reason) {
  transport::Engine& engine = engine_of(current_device);
  for (transport::GroupId group : engine.groups()) engine.abort(group, reason);
}

void close_group(transport::GroupId group) {
  trace::invalidate_captures();
  transport::Engine& engine = engine_of(current_device);
  runtime::Runtime* runtime = runtime::Runtime::if_running();
  if (runtime == nullptr) return engine.close(group);
  if (runtime->is_stuck_since_interrupt()) abort_all_groups("it was interrupted");
  run_in_order([&engine, group] { engine.close(group); });
}

}  // namespace

Communicator::Communicator(const transport::Membership& membership,
                           const transport::Rendezvous& rendezvous)
    : size_(std::ssize(membership.members)),
      group_{engine_of(device_), 0, membership.rank, membership.members,
             static_cast<int64_t>(std::hash<std::string>()(membership.name))},
      serial_(++communicators_made) {
  watch_for_forks();  // A child that closed the group would close it for this process too.
  compile::on_compiling = [](bool now) { engine_of(current_device).set_compiling(now); };
  // Asking whether ranks of other hosts are alive takes a connection to each.
  const auto usual_end = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  transport::Rendezvous watchful = rendezvous;
  watchful.check_interrupt = [&] {
    rendezvous.check_interrupt();
    if (const int failed = failed_device; failed >= 0) {
      throw transport::Error(str_cat("rank ", failed, " failed before a group could be formed"));
    }
  };
  watchful.check_alive = [&](const Dims& ranks) {
    if (std::chrono::steady_clock::now() > usual_end) group_.engine.check_alive(ranks);
  };
  transport::Connections connections = connect(membership, watchful);
  local_size_ = std::ssize(connections.hosts.ranks_beside(membership.rank));
  sharing_failure_ = connections.sharing_failure;
  group_.id = group_.engine.add(membership, std::move(connections));
}

Route& Communicator::route() {
  const pjrt::Client& client = runtime::Runtime::get().client();
  std::scoped_lock lock(mutex_);
  if (route_) return *route_;
  if (is_of_threads_ || client.plugin().spans_processes()) {
    route_ = native_route(group_);
  } else if (device_ == 0 && client.is_cpu() && pjrt::has_ffi(client)) {
    route_ = ffi_route(group_);
    is_in_program_ = true;
  } else {
    route_ = route_through_host(group_);
  }
  return *route_;
}

bool Communicator::prefers_few_calls(const at::Tensor& like) {
  if (!like.is_xla()) return false;
  const DeviceScope scope(device_);
  route();
  return !is_in_program_;
}

void Communicator::record(CacheKey key, at::TensorList inputs, at::TensorList outputs,
                          std::span<const ir::Scalar> scalars,
                          c10::function_ref<Nodes(Route&, const Arrays&)> make) {
  const c10::Device given = (inputs.empty() ? outputs : inputs)[0].device();
  TORCH_CHECK_VALUE(given == tensor::xla_device(), "expected tensors on ", tensor::xla_device(),
                    ", the current device when the group was made, got them on ", given);
  const CallTensors call(inputs, outputs);
  call.arrays.append_to(key);
  Route& chosen = route();
  std::vector<ir::Scalar> all_scalars(scalars.begin(), scalars.end());
  if (is_in_program_) {
    // The group is an argument, so a program serves every group of these ranks.
    key.push_back(group_.rank);
    append_list(key, group_.members);
    all_scalars.push_back({.bits = group_.id, .varies = true, .family = ir::Scalar::kGroupFamily});
  } else {
    key.push_back(-serial_);
  }
  const auto make_primitives = [&] {
    std::vector<ir::PrimitivePtr> primitives;
    for (ir::Primitive& node : make(chosen, call.arrays))
      primitives.push_back(intern(std::move(node), key));
    return primitives;
  };
  record_nodes(primitives_.find_or_make(key, make_primitives), call, all_scalars);
}

void Communicator::run(Collective collective, at::TensorList inputs, at::TensorList outputs) {
  const DeviceScope scope(device_);
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const char* call = name_of(collective.kind);
  const at::Tensor& like = check_tensors(call, inputs, outputs);
  collective.dtype = tensor::to_dtype(like.scalar_type());
  TORCH_CHECK_VALUE(can_reduce(collective.reduction, collective.dtype), call, ": ReduceOp.",
                    name_of(collective.reduction), " is not defined for ",
                    name_of(collective.dtype));
  check_open();
  ++collectives_;
  if (like.is_xla()) {
    CacheKey key = {kCollective};
    key.reserve(kUsualKeyLength);
    collective.append_to(key);
    record(std::move(key), inputs, outputs, {}, [&](Route& route, const Arrays& arrays) {
      return route.collective(collective, arrays);
    });
    count_call(collective.kind);
    return;
  }
  const at::Tensor input = joined_on_host(inputs, like, true);
  const at::Tensor output =
      collective.is_in_place(group_.rank) ? input : joined_on_host(outputs, like, false);
  run_in_order([group = group_, collective, input, output] {
    group.run(collective, input.data_ptr(), output.data_ptr());
  });
  split_on_host(output, outputs);
}

void Communicator::barrier(transport::Timeout timeout) {
  ++collectives_;
  const DeviceScope scope(device_);
  tensor::with_torch_errors([] {
    runtime::Runtime::get().cut(trace::Cause::here(trace::Cause::kPeers, "a barrier was called"));
  });
  run_in_order([=, group = group_] { group.run(Collective{}, nullptr, nullptr, timeout); });
}

void Communicator::send(const at::Tensor& tensor, int64_t peer, int64_t tag) {
  const DeviceScope scope(device_);
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const transport::Envelope envelope = envelope_of(check_tensors("send", tensor, {}), tag);
  check_open();
  if (tensor.is_xla()) {
    const std::array scalars = {ir::Scalar{.bits = tag}};
    record({kSend, peer, static_cast<int64_t>(envelope.dtype)}, tensor, {}, scalars,
           [&](Route& route, const Arrays& arrays) {
             return route.send(peer, envelope.dtype, arrays);
           });
    return;
  }
  run_in_order([=, group = group_, data = joined_on_host(tensor, tensor, true)] {
    group.engine.send(group.id, peer, envelope, data.data_ptr());
  });
}

int64_t Communicator::claim(const at::Tensor& tensor, int64_t peer, int64_t tag) {
  envelope_of(check_tensors("recv", {}, tensor), tag);
  trace::Capture::refuse("receive a message");
  std::scoped_lock lock(mutex_);
  return claimed_[{peer, tag}]++;
}

void Communicator::receive(const at::Tensor& tensor, int64_t peer, int64_t tag, int64_t number) {
  const DeviceScope scope(device_);
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const transport::Envelope envelope = envelope_of(check_tensors("recv", {}, tensor), tag);
  check_open();
  if (tensor.is_xla()) {
    const std::array scalars = {ir::Scalar{.bits = tag},
                                ir::Scalar{.bits = number, .varies = true}};
    record({kReceive, peer, static_cast<int64_t>(envelope.dtype)}, {}, tensor, scalars,
           [&](Route& route, const Arrays& arrays) {
             return route.receive(peer, envelope.dtype, arrays);
           });
    return;
  }
  const at::Tensor data = joined_on_host(tensor, tensor, false);
  run_in_order([=, group = group_] {
    group.engine.receive(group.id, peer, envelope, number, data.data_ptr());
  });
  split_on_host(data, tensor);
}

Dims Communicator::next_numbers(int64_t tag) {
  std::scoped_lock lock(mutex_);
  Dims numbers;
  for (int64_t peer = 0; peer < size_; ++peer) numbers.push_back(claimed_[{peer, tag}]);
  return numbers;
}

bool Communicator::is_due(int64_t peer, int64_t tag, int64_t number) const {
  const DeviceScope scope(device_);
  runtime::Runtime::get().cut_if_effects_pending();  // The peer may be waiting for this rank first.
  return group_.engine.is_due(group_.id, peer, tag, number);
}

bool Communicator::is_any_due(int64_t tag) {
  const Dims numbers = next_numbers(tag);
  return std::ranges::any_of(other_axes(size_, {group_.rank}),
                             [&](int64_t peer) { return is_due(peer, tag, numbers[peer]); });
}

int64_t Communicator::wait_for_sender(int64_t tag) {
  const DeviceScope scope(device_);
  const Dims numbers = next_numbers(tag);
  const auto sender = std::make_shared<int64_t>();
  run_in_order(
      [=, group = group_] { *sender = group.engine.wait_for_sender(group.id, tag, numbers); });
  return *sender;
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) const {
  group_.engine.set_timeout(group_.id, timeout);
}

void Communicator::check_open() const {
  TORCH_CHECK_WITH(DistBackendError, !closed_, "this xla process group has been destroyed");
}

void Communicator::close() {
  const DeviceScope scope(device_);
  if (!closed_.exchange(true) && !is_forked_child()) close_group(group_.id);
}

void Communicator::abort(const std::string& reason) const {
  group_.engine.abort(group_.id, reason);
}

void set_ranks_are_threads(bool are_threads) {
  ranks_are_threads = are_threads;
  failed_device = -1;
}

void close_all_groups(bool failed) {
  if (is_forked_child()) return;
  if (failed && ranks_are_threads) failed_device = current_device;
  std::set<int> devices = {current_device};
  for (const runtime::Runtime* own : runtime::Runtime::of_this_rank())
    devices.insert(own->device());
  std::exception_ptr first_error;
  for (int device : devices) {
    const DeviceScope scope(device);
    if (failed) abort_all_groups("it ended with an exception");
    for (transport::GroupId group : engine_of(device).groups()) {
      try {
        close_group(group);
      } catch (const c10::Error&) {
        if (!first_error) first_error = std::current_exception();
      }
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace torch_pjrt::distributed
