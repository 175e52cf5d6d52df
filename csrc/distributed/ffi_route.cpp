// Communication as calls through the FFI into the transport.
//
// XLA orders custom calls by their data alone, so each takes a small array from the one before.
// A collective is a start call, which never blocks, and a finish call just before its first use.
#include <algorithm>
#include <array>
#include <mutex>

#include "base/timeline.h"
#include "distributed/native_form.h"
#include "distributed/route.h"
#include "hlo/arrays.h"
#include "pjrt/ffi.h"
#include "runtime/runtime.h"

namespace torch_pjrt::distributed {
namespace {

using hlo::Op;
using hlo::Ops;
using ir::LoweringContext;

constexpr const char* kStart = "torch_pjrt.collective_start";
constexpr const char* kFinish = "torch_pjrt.collective_finish";
constexpr const char* kSendFunction = "torch_pjrt.send";
constexpr const char* kReceiveFunction = "torch_pjrt.receive";

// The array that is threaded through the calls. A start call says in it what it has started.
struct Ticket {
  transport::GroupId group;
  int64_t number;
  const void* input;
  const void* output;
};

transport::Engine& engine() {
  static transport::Engine& first = engine_of(0);
  return first;
}

Type ticket_type() { return {DType::kI64, {sizeof(Ticket) / sizeof(int64_t)}}; }

int64_t integer_at(const pjrt::FfiCall& call, size_t operand) {
  return *static_cast<const int64_t*>(call.operand(operand).data);
}

// (order, input, group) -> (ticket, output)
void start(const pjrt::FfiCall& call) {
  const auto collective = transport::Collective::from(call.config());
  const transport::GroupId group = integer_at(call, 2);
  *static_cast<Ticket*>(call.result(0).data) = {
      group, engine().start(group, collective, call.operand(1).data, call.result(1).data),
      call.operand(1).data, call.result(1).data};
}

// (order, ticket, output, input unless in place) -> (order, output), for a kind of collective.
void finish(const pjrt::FfiCall& call) {
  const auto& ticket = *static_cast<const Ticket*>(call.operand(1).data);
  if (ticket.output != call.result(1).data ||
      ticket.input != call.operand(call.operand_count() - 1).data) {
    throw transport::Error("the compiler moved a collective's buffer while it was in use");
  }
  const ScopedSpan span(Row::kCollectives, "wait for ",
                        name_of(static_cast<transport::Kind>(call.config()[0])));
  engine().finish(ticket.group, ticket.number);
}

// The configuration of both is the peer, the dtype and the count.
transport::Envelope envelope_of(const pjrt::FfiCall& call) {
  return {integer_at(call, 1), static_cast<DType>(call.config()[1]), call.config()[2]};
}

// (order, tag, group, input) -> order
void send_operand(const pjrt::FfiCall& call) {
  const ScopedSpan span(Row::kCollectives, "send");
  engine().send(integer_at(call, 2), call.config()[0], envelope_of(call), call.operand(3).data);
}

// (order, tag, number, group) -> (order, output)
void receive(const pjrt::FfiCall& call) {
  const ScopedSpan span(Row::kCollectives, "wait for recv");
  engine().receive(integer_at(call, 3), call.config()[0], envelope_of(call), integer_at(call, 2),
                   call.result(1).data);
}

void register_functions() {
  const pjrt::Client& client = runtime::Runtime::get().client();
  static std::mutex mutex;
  static bool registered = false;
  std::scoped_lock lock(mutex);
  if (registered) return;
  pjrt::register_ffi_function<start>(client, kStart);
  pjrt::register_ffi_function<finish>(client, kFinish);
  pjrt::register_ffi_function<send_operand>(client, kSendFunction);
  pjrt::register_ffi_function<receive>(client, kReceiveFunction);
  pjrt::on_ffi_failure = [](const char* reason) { engine().abort_unfinished(reason); };
  registered = true;
}

// Puts the call after all earlier ones. Operand and result 0 of `call` are the order.
Ops call_in_order(LoweringContext& context, Ops operands, hlo::CustomCall call) {
  if (context.builder.target.portable) {
    throw std::invalid_argument("a send or recv has no portable StableHLO form");
  }
  if (!context.order) context.order = hlo::full(context.builder, ticket_type(), 0);
  operands.insert(operands.begin(), context.order);
  call.results.insert(call.results.begin(), ticket_type());
  call.has_side_effect = true;
  Ops results = custom_call(operands, call);
  context.order = results[0];
  return results;
}

bool is_row_major(std::span<const ir::Geometry> parts) {
  return parts.size() == 1 && parts[0].is_stored_row_major();
}

// Whether the operands are one array, whose bytes can be sent as they lie.
bool has_plain_operand(const ir::Evaluation& call) {
  return is_row_major(call.operand_geometries) && call.operand_geometries[0].dense;
}

void evaluate_collective(ir::Evaluation& call, const transport::Collective& collective,
                         const Type& output, bool in_place) {
  // A result that is one row-major array needs no copy.
  const bool is_direct =
      is_row_major(call.result_geometries) &&
      (!in_place || (call.operands.size() == 1 &&
                     call.operand_geometries[0].sizes == call.result_geometries[0].sizes));
  const auto buffers = std::make_shared<std::array<pjrt::Buffer, 2>>();
  auto& [input, fresh] = *buffers;
  // Nor does such an operand, unless it is to be overwritten.
  call.reads_until_finish = !in_place && has_plain_operand(call);
  if (in_place ? !is_direct : !call.reads_until_finish) input = joined_operands(call, output.dtype);
  if (!is_direct && (!in_place || call.operands.empty()))
    fresh = pjrt::Buffer::allocate(output.bytes());
  std::byte* received = fresh ? fresh.data() : input.data();
  if (is_direct) received = in_place ? call.overwrite(0, 0) : call.allocate(0);
  const std::byte* sent = in_place ? received : input.data();
  if (call.reads_until_finish) sent = call.operands[0].data;
  const transport::GroupId group = call.scalars[0].bits;
  const int64_t number = engine().start(group, collective, sent, received);
  call.finishes_soon = [=] { return engine().finishes_soon(group, number); };
  call.finish = [=, kind = collective.kind, kept = buffers,
                 split = is_direct ? nullptr : result_splitter(call)] {
    const ScopedSpan span(Row::kCollectives, "wait for ", name_of(kind));
    engine().finish(group, number);
    if (split) split(received);
  };
}

class FfiRoute final : public Route {
 public:
  explicit FfiRoute(Group group) : group_(std::move(group)) { register_functions(); }

  Nodes collective(const transport::Collective& collective, const Arrays& arrays) override {
    Dims config;
    collective.append_to(config);
    const Dims finishing = {static_cast<int64_t>(collective.kind)};
    const bool in_place = collective.is_in_place(group_.rank);
    const Type output = joined_type(arrays.results, collective.dtype);
    ir::Primitive primitive{.name = name_of(collective.kind), .kind = ir::Primitive::Kind::kAsync};
    primitive.works_in_place = in_place && arrays.operands.size() == 1 &&
                               arrays.operands[0].lies_like(ir::Geometry::contiguous(output));
    primitive.lower = [=, group = group_, parts = arrays.results](
                          LoweringContext& context, const Ops& operands, const Ops& scalars) {
      if (context.builder.target.portable) {
        return NativeForm(collective, group.rank, std::ssize(group.members))
            .write(context.builder, operands, parts, group.members);
      }
      const Op input = joined_array(context.builder, operands, output.dtype);
      hlo::CustomCall call{.target = kStart, .config = config, .results = {output}};
      if (in_place) call.operand_to_result_aliases = {{1, 1}};
      Ops started = call_in_order(context, {input, scalars[0]}, call);
      if (!in_place) started.push_back(input);
      return started;
    };
    primitive.finish = [=, parts = arrays.results](LoweringContext& context, const Ops& started) {
      if (context.builder.target.portable) return started;
      return split_array(
          call_in_order(context, started, {kFinish, finishing, {output}, {{2, 1}}})[1], parts);
    };
    primitive.evaluate = [=](ir::Evaluation& call) {
      evaluate_collective(call, collective, output, in_place);
      return true;
    };
    return one_node(std::move(primitive), arrays);
  }

  Nodes send(int64_t peer, DType dtype, const Arrays& arrays) override {
    const Dims config = {peer, static_cast<int64_t>(dtype), count_of(arrays.operands)};
    const auto lower = [=](LoweringContext& context, const Ops& operands, const Ops& scalars) {
      call_in_order(context,
                    {scalars[0], scalars[1], joined_array(context.builder, operands, dtype)},
                    {kSendFunction, config});
      return Ops{};
    };
    const auto evaluate = [=, count = count_of(arrays.operands)](ir::Evaluation& call) {
      const ScopedSpan span(Row::kCollectives, "send");
      const pjrt::Buffer joined =
          has_plain_operand(call) ? pjrt::Buffer() : joined_operands(call, dtype);
      engine().send(call.scalars[1].bits, peer, {call.scalars[0].bits, dtype, count},
                    joined ? joined.data() : call.operands[0].data);
      return true;
    };
    return one_node({.name = "send", .lower = lower, .evaluate = evaluate}, arrays);
  }

  Nodes receive(int64_t peer, DType dtype, const Arrays& arrays) override {
    const Dims config = {peer, static_cast<int64_t>(dtype), count_of(arrays.results)};
    const auto lower = [=, parts = arrays.results](LoweringContext& context, const Ops&,
                                                   const Ops& scalars) {
      const hlo::CustomCall call{kReceiveFunction, config, {joined_type(parts, dtype)}};
      return split_array(call_in_order(context, scalars, call)[1], parts);
    };
    const auto evaluate = [=, count = count_of(arrays.results)](ir::Evaluation& call) {
      const ScopedSpan span(Row::kCollectives, "wait for recv");
      transport::Scratch message = engine().take_message(
          call.scalars[2].bits, peer, {call.scalars[0].bits, dtype, count}, call.scalars[1].bits);
      if (is_row_major(call.result_geometries)) {  // It replaces even a donated buffer.
        std::byte* const data = message.release();
        call.results[0] = {data, pjrt::Buffer::Owner(data, message.get_deleter())};
      } else {
        result_splitter(call)(message.get());
      }
      return true;
    };
    return one_node({.name = "recv", .lower = lower, .evaluate = evaluate}, arrays);
  }

 private:
  Nodes one_node(ir::Primitive primitive, const Arrays& arrays) const {
    primitive.operands = arrays.operands;
    primitive.results = arrays.results;
    primitive.effect = {[](const std::string& why, std::span<const ir::Scalar> scalars) {
                          engine().abort(scalars.back().bits, why);
                        },
                        primitive.kind == ir::Primitive::Kind::kAsync, group_.members.size() > 1};
    return {std::move(primitive)};
  }

  Group group_;
};

}  // namespace

std::unique_ptr<Route> ffi_route(const Group& group) { return std::make_unique<FfiRoute>(group); }

}  // namespace torch_pjrt::distributed
