#include "distributed/host_route.h"

#include "base/metrics.h"
#include "base/text.h"
#include "base/timeline.h"
#include "distributed/native_form.h"
#include "hlo/arrays.h"

namespace torch_pjrt::distributed {
namespace {

using hlo::Op;
using hlo::Ops;
using ir::Geometry;
using ir::LoweringContext;
using ir::Primitive;
using Bytes = std::vector<std::byte>;

Type flat_type(const Parts& parts, DType dtype) {
  return {dtype, {joined_type(parts, dtype).numel()}};
}

Bytes download(const ir::StandaloneCall& call, const Type& type) {
  ++counter("TransfersThroughHost");
  Bytes bytes(type.bytes());
  call.client.download(*call.operand, type, 0, bytes);
  return bytes;
}

auto joining(DType dtype) {
  return [dtype](hlo::Builder& builder, const Ops& parts) {
    return flatten(joined_array(builder, parts, dtype));
  };
}

// What a dump shows for work that no program does.
Primitive::Lower stand_in(const std::string& name, const std::vector<Type>& results) {
  return [=](LoweringContext& context, Ops operands, const Ops&) {
    if (context.builder.target.portable) {
      throw std::invalid_argument(str_cat("a ", name, " has no portable StableHLO form"));
    }
    operands.push_back(context.builder.integer(0));
    return custom_call(operands, {"through_host." + name, {}, results, {}, true});
  };
}

}  // namespace

Nodes HostRoute::around(Primitive middle, const Arrays& arrays, Pack pack, Unpack unpack) const {
  Nodes nodes;
  if (!middle.operands.empty()) {
    nodes.push_back(
        {.name = "pack for " + middle.name,
         .operands = arrays.operands,
         .results = middle.operands,
         .lower = [pack = std::move(pack)](LoweringContext& context, const Ops& parts, const Ops&) {
           return Ops{pack(context.builder, parts)};
         }});
  }
  middle.kind = Primitive::Kind::kStandalone;
  middle.effect = {[group = group_](const std::string& why, std::span<const ir::Scalar>) {
    group.engine.abort(group.id, why);
  }};
  nodes.push_back(middle);
  if (!arrays.results.empty()) {
    nodes.push_back({.name = "unpack from " + middle.name,
                     .operands = middle.results,
                     .results = arrays.results,
                     .lower = [unpack = std::move(unpack), parts = arrays.results](
                                  LoweringContext&, const Ops& whole, const Ops&) {
                       return unpack(whole[0], parts);
                     }});
  }
  return nodes;
}

Nodes HostRoute::collective(const transport::Collective& collective, const Arrays& arrays) {
  const Type sent = flat_type(arrays.operands, collective.dtype);
  const Type received = flat_type(arrays.results, collective.dtype);
  Primitive middle{.name = name_of(collective.kind), .operands = {Geometry::contiguous(sent)}};
  if (!arrays.results.empty()) middle.results = {Geometry::contiguous(received)};
  middle.lower = [=, group = group_, has_input = !arrays.operands.empty(), results = middle.results,
                  shown = stand_in(middle.name, {received})](LoweringContext& context,
                                                             const Ops& whole, const Ops& scalars) {
    if (!context.builder.target.portable) return shown(context, whole, scalars);
    return NativeForm(collective, group.rank, std::ssize(group.members))
        .write(context.builder, has_input ? whole : Ops(), results, group.members);
  };
  middle.run_standalone = [=, group = group_,
                           keeps = !arrays.results.empty()](const ir::StandaloneCall& call) {
    Bytes input = download(call, sent);
    Bytes fresh(collective.is_in_place(group.rank) ? 0 : received.bytes());
    Bytes& output = fresh.empty() ? input : fresh;
    group.run(collective, input.data(), output.data());
    return keeps ? call.client.upload(output.data(), received) : pjrt::Buffer();
  };
  return around(std::move(middle), arrays, joining(collective.dtype), split_array);
}

Nodes HostRoute::send(int64_t peer, DType dtype, const Arrays& arrays) {
  const Type sent = flat_type(arrays.operands, dtype);
  Primitive middle{.name = "send", .operands = {Geometry::contiguous(sent)}};
  middle.lower = stand_in(middle.name, {sent});
  middle.run_standalone = [=, group = group_,
                           count = count_of(arrays.operands)](const ir::StandaloneCall& call) {
    const ScopedSpan span(Row::kCollectives, "send");
    group.engine.send(group.id, peer, {call.scalars[0], dtype, count}, download(call, sent).data());
    return pjrt::Buffer();
  };
  return around(std::move(middle), arrays, joining(dtype), nullptr);
}

Nodes HostRoute::receive(int64_t peer, DType dtype, const Arrays& arrays) {
  const Type received = flat_type(arrays.results, dtype);
  Primitive middle{.name = "recv", .lower = stand_in("recv", {received})};
  if (!arrays.results.empty()) middle.results = {Geometry::contiguous(received)};
  middle.run_standalone = [=, group = group_,
                           count = count_of(arrays.results)](const ir::StandaloneCall& call) {
    const ScopedSpan span(Row::kCollectives, "wait for recv");
    Bytes bytes(received.bytes());
    group.engine.receive(group.id, peer, {call.scalars[0], dtype, count}, call.scalars[1],
                         bytes.data());
    return count != 0 ? call.client.upload(bytes.data(), received) : pjrt::Buffer();
  };
  return around(std::move(middle), arrays, nullptr, split_array);
}

std::unique_ptr<Route> route_through_host(const Group& group) {
  return std::make_unique<HostRoute>(group);
}

}  // namespace torch_pjrt::distributed
