#include "distributed/nodes.h"

#include <array>
#include <mutex>

#include "base/process.h"
#include "base/timeline.h"
#include "graph/runtime.h"
#include "hlo/arrays.h"
#include "pjrt/ffi.h"

namespace torch_pjrt::distributed {
namespace {

using graph::Emission;
using hlo::Op;
using hlo::Ops;
using transport::GroupId;

constexpr const char* kStart = "torch_pjrt.collective_start";
constexpr const char* kFinish = "torch_pjrt.collective_finish";
constexpr const char* kSend = "torch_pjrt.send";
constexpr const char* kReceive = "torch_pjrt.receive";

// The array that is threaded through the calls. A start call says in it what it has started.
struct Ticket {
  int64_t number;
  const void* input;
  const void* output;
};

Type ticket_type() { return {DType::kI64, {sizeof(Ticket) / sizeof(int64_t)}}; }

int64_t integer_at(const pjrt::HostCall& call, size_t operand) {
  return *static_cast<const int64_t*>(call.operand(operand).data);
}

// (order, input) -> (ticket, output)
void start(const pjrt::HostCall& call) {
  const auto collective = transport::Collective::from(call.config().subspan(1));
  *static_cast<Ticket*>(call.result(0).data) = {
      engine().start(call.config()[0], collective, call.operand(1).data, call.result(1).data),
      call.operand(1).data, call.result(1).data};
}

// (order, ticket, output, input unless in place) -> (order, output), for a group and a kind.
void finish(const pjrt::HostCall& call) {
  const auto& ticket = *static_cast<const Ticket*>(call.operand(1).data);
  if (ticket.output != call.result(1).data ||
      ticket.input != call.operand(call.operand_count() - 1).data) {
    throw transport::Error("the compiler moved a collective's buffer while it was in use");
  }
  const ScopedSpan span(Row::kCollectives, "wait for ",
                        name_of(static_cast<transport::Kind>(call.config()[1])));
  engine().finish(call.config()[0], ticket.number);
}

// The configuration of both is the group, the peer, the dtype and the count.
transport::Envelope envelope_of(const pjrt::HostCall& call) {
  return {integer_at(call, 1), static_cast<DType>(call.config()[2]), call.config()[3]};
}

// (order, tag, input) -> order
void send(const pjrt::HostCall& call) {
  const ScopedSpan span(Row::kCollectives, "send");
  engine().send(call.config()[0], call.config()[1], envelope_of(call), call.operand(2).data);
}

// (order, tag, number) -> (order, output)
void receive(const pjrt::HostCall& call) {
  const ScopedSpan span(Row::kCollectives, "wait for recv");
  engine().receive(call.config()[0], call.config()[1], envelope_of(call), integer_at(call, 2),
                   call.result(1).data);
}

void register_functions() {
  const pjrt::Client& client = graph::Runtime::get().client();
  static std::mutex mutex;
  static bool registered = false;
  std::scoped_lock lock(mutex);
  if (registered) return;
  pjrt::register_host_function<start>(client, kStart);
  pjrt::register_host_function<finish>(client, kFinish);
  pjrt::register_host_function<send>(client, kSend);
  pjrt::register_host_function<receive>(client, kReceive);
  registered = true;
}

// Puts the call after all earlier ones. Operand and result 0 of `call` are the order.
Ops call_in_order(Emission& emission, Ops operands, hlo::CustomCall call) {
  if (!emission.order) emission.order = hlo::full(emission.builder, ticket_type(), 0);
  operands.insert(operands.begin(), emission.order);
  call.results.insert(call.results.begin(), ticket_type());
  call.has_side_effect = true;
  Ops results = custom_call(operands, call);
  emission.order = results[0];
  return results;
}

int64_t count_of(const std::vector<graph::Geometry>& parts) {
  int64_t count = 0;
  for (const graph::Geometry& part : parts) count += product(part.sizes);
  return count;
}

// XLA removes empty arrays, so one element stands in for none.
Op joined_array(Emission& emission, const Ops& parts, DType dtype) {
  if (parts.empty()) return hlo::full(emission.builder, {dtype, {1}}, 0);
  if (parts.size() == 1) return parts[0];
  Ops flat;
  for (Op part : parts) flat.push_back(flatten(part));
  return concatenate(flat, 0);
}

Type joined_type(const std::vector<graph::Geometry>& parts, DType dtype) {
  return parts.size() == 1 ? parts[0].type() : Type{dtype, {std::max<int64_t>(count_of(parts), 1)}};
}

Ops split_array(Op whole, const std::vector<graph::Geometry>& parts) {
  if (parts.size() == 1) return {reshape(whole, parts[0].sizes)};
  Ops pieces;
  int64_t start = 0;
  for (const graph::Geometry& part : parts) {
    pieces.push_back(reshape(slice_axis(whole, 0, start, product(part.sizes)), part.sizes));
    start += product(part.sizes);
  }
  return pieces;
}

// `config` starts with the group. `complete` adds to the template what is its own.
graph::TemplatePtr cached(const std::string& name, const Words& config, Arrays arrays,
                          const std::function<void(graph::Template&)>& complete) {
  Words key;
  append_list(key, name);
  append_list(key, config);
  key.push_back(std::ssize(arrays.operands));
  for (const graph::Geometry& operand : arrays.operands) operand.append_to(key);
  for (const graph::Geometry& result : arrays.results) result.append_to(key);
  struct Cache : WordCache<graph::TemplatePtr> {};
  return immortal<Cache>().find_or_make(key, [&] {
    register_functions();
    graph::Template pattern{
        .name = name,
        .operands = std::move(arrays.operands),
        .results = std::move(arrays.results),
        .abandon = [group = config[0]](const std::string& why) { engine().abort(group, why); }};
    complete(pattern);
    return std::make_shared<const graph::Template>(std::move(pattern));
  });
}

}  // namespace

transport::Engine& engine() { return immortal<transport::Engine>(); }

graph::TemplatePtr collective_template(GroupId group, int64_t rank,
                                       const transport::Collective& collective, Arrays arrays) {
  Words config = {group};
  collective.append_to(config);
  return cached(name_of(collective.kind), config, std::move(arrays), [&](graph::Template& pattern) {
    pattern.group = group;
    const bool in_place = collective.is_in_place(rank);
    const auto kind = static_cast<int64_t>(collective.kind);
    const Type output = joined_type(pattern.results, collective.dtype);
    pattern.emit = [=](Emission& emission, const Ops& operands, const Ops&) {
      const Op input = joined_array(emission, operands, output.dtype);
      hlo::CustomCall call{.target = kStart, .config = config, .results = {output}};
      if (in_place) call.operand_to_result_aliases = {{1, 1}};
      Ops started = call_in_order(emission, {input}, call);
      if (!in_place) started.push_back(input);
      return started;
    };
    pattern.finish = [=, parts = pattern.results](Emission& emission, const Ops& started) {
      return split_array(
          call_in_order(emission, started, {kFinish, {group, kind}, {output}, {{2, 1}}})[1], parts);
    };
  });
}

graph::TemplatePtr send_template(GroupId group, int64_t peer, DType dtype, Arrays arrays) {
  const Words config = {group, peer, static_cast<int64_t>(dtype), count_of(arrays.operands)};
  return cached("send", config, std::move(arrays), [&](graph::Template& pattern) {
    pattern.emit = [=](Emission& emission, const Ops& operands, const Ops& scalars) {
      call_in_order(emission, {scalars[0], joined_array(emission, operands, dtype)},
                    {kSend, config});
      return Ops{};
    };
  });
}

graph::TemplatePtr receive_template(GroupId group, int64_t peer, DType dtype, Arrays arrays) {
  const Words config = {group, peer, static_cast<int64_t>(dtype), count_of(arrays.results)};
  return cached("recv", config, std::move(arrays), [&](graph::Template& pattern) {
    pattern.emit = [=, parts = pattern.results](Emission& emission, const Ops&,
                                                const Ops& scalars) {
      const hlo::CustomCall call{kReceive, config, {joined_type(parts, dtype)}};
      return split_array(call_in_order(emission, scalars, call)[1], parts);
    };
  });
}

}  // namespace torch_pjrt::distributed
