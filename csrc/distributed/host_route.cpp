#include "distributed/host_route.h"

#include "base/text.h"
#include "base/timeline.h"
#include "distributed/native_form.h"
#include "graph/compiler.h"
#include "graph/metrics.h"
#include "hlo/arrays.h"

namespace torch_pjrt::distributed {
namespace {

using graph::Emission;
using graph::Geometry;
using graph::Template;
using hlo::Op;
using hlo::Ops;
using Bytes = std::vector<std::byte>;

Type flat_type(const Parts& parts, DType dtype) {
  return {dtype, {joined_type(parts, dtype).numel()}};
}

Bytes download(const graph::Alone& call, const Type& type) {
  ++graph::counter("TransfersThroughHost");
  Bytes bytes(type.bytes());
  call.compiler.client.download(*call.operand, type, 0, bytes);
  return bytes;
}

auto joining(DType dtype) {
  return [dtype](hlo::Builder& builder, const Ops& parts) {
    return flatten(joined_array(builder, parts, dtype));
  };
}

// What a dump shows for work that no program does.
Template::Emit stand_in(const std::string& name, const std::vector<Type>& results) {
  return [=](Emission& emission, Ops operands, const Ops&) {
    if (emission.builder.portable) {
      throw std::invalid_argument(cat("a ", name, " has no portable StableHLO form"));
    }
    operands.push_back(emission.builder.integer(0));
    return custom_call(operands, {"through_host." + name, {}, results, {}, true});
  };
}

}  // namespace

Nodes HostRoute::around(Template middle, const Arrays& arrays, Pack pack, Unpack unpack) const {
  Nodes nodes;
  const auto add = [&](Template pattern) {
    nodes.push_back(std::make_shared<const Template>(std::move(pattern)));
  };
  if (!middle.operands.empty()) {
    add({.name = "pack for " + middle.name,
         .operands = arrays.operands,
         .results = middle.operands,
         .emit = [pack = std::move(pack)](Emission& emission, const Ops& parts, const Ops&) {
           return Ops{pack(emission.builder, parts)};
         }});
  }
  middle.abandon = [group = group_](const std::string& why) { group.engine.abort(group.id, why); };
  add(middle);
  if (!arrays.results.empty()) {
    add({.name = "unpack from " + middle.name,
         .operands = middle.results,
         .results = arrays.results,
         .emit = [unpack = std::move(unpack), parts = arrays.results](
                     Emission&, const Ops& whole, const Ops&) { return unpack(whole[0], parts); }});
  }
  return nodes;
}

Nodes HostRoute::collective(const transport::Collective& collective, const Arrays& arrays) {
  const Type sent = flat_type(arrays.operands, collective.dtype);
  const Type received = flat_type(arrays.results, collective.dtype);
  Template middle{.name = name_of(collective.kind), .operands = {Geometry::contiguous(sent)}};
  if (!arrays.results.empty()) middle.results = {Geometry::contiguous(received)};
  middle.emit = [=, group = group_, has_input = !arrays.operands.empty(), results = middle.results,
                 shown = stand_in(middle.name, {received})](Emission& emission, const Ops& whole,
                                                            const Ops& scalars) {
    if (!emission.builder.portable) return shown(emission, whole, scalars);
    return NativeForm(collective, group.rank, std::ssize(group.members))
        .write(emission.builder, has_input ? whole : Ops(), results, group.members);
  };
  middle.run_alone = [=, group = group_,
                      keeps = !arrays.results.empty()](const graph::Alone& call) {
    Bytes input = download(call, sent);
    Bytes fresh(collective.is_in_place(group.rank) ? 0 : received.bytes());
    Bytes& output = fresh.empty() ? input : fresh;
    group.run(collective, input.data(), output.data());
    return keeps ? call.compiler.client.upload(output.data(), received) : nullptr;
  };
  return around(std::move(middle), arrays, joining(collective.dtype), split_array);
}

Nodes HostRoute::send(int64_t peer, DType dtype, const Arrays& arrays) {
  const Type sent = flat_type(arrays.operands, dtype);
  Template middle{.name = "send", .operands = {Geometry::contiguous(sent)}};
  middle.emit = stand_in(middle.name, {sent});
  middle.run_alone = [=, group = group_,
                      count = count_of(arrays.operands)](const graph::Alone& call) {
    const ScopedSpan span(Row::kCollectives, "send");
    group.engine.send(group.id, peer, {call.scalars[0], dtype, count}, download(call, sent).data());
    return pjrt::Buffer();
  };
  return around(std::move(middle), arrays, joining(dtype), nullptr);
}

Nodes HostRoute::receive(int64_t peer, DType dtype, const Arrays& arrays) {
  const Type received = flat_type(arrays.results, dtype);
  Template middle{.name = "recv", .emit = stand_in("recv", {received})};
  if (!arrays.results.empty()) middle.results = {Geometry::contiguous(received)};
  middle.run_alone = [=, group = group_,
                      count = count_of(arrays.results)](const graph::Alone& call) {
    const ScopedSpan span(Row::kCollectives, "wait for recv");
    Bytes bytes(received.bytes());
    group.engine.receive(group.id, peer, {call.scalars[0], dtype, count}, call.scalars[1],
                         bytes.data());
    return count != 0 ? call.compiler.client.upload(bytes.data(), received) : nullptr;
  };
  return around(std::move(middle), arrays, nullptr, split_array);
}

std::unique_ptr<Route> route_through_host(const Group& group) {
  return std::make_unique<HostRoute>(group);
}

}  // namespace torch_pjrt::distributed
