#include "ir/control_flow.h"

#include <utility>

#include "hlo/algorithms.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::ir {
namespace {

using hlo::Op;
using hlo::Ops;

// So many multiplications take about as long as a node in a loop.
constexpr int64_t kMultiplicationsPerNode = 10'000;
// What a loop of unknown length counts as, which keeps it off a thread that must stay responsive.
constexpr int64_t kManyIterations = 1'000'000;

Ops part_of(const Ops& ops, size_t start, size_t count) {
  const auto part = std::span(ops).subspan(start, count);
  return {part.begin(), part.end()};
}

// Writes bodies into the regions of one op. The error word is the last of what they pass on.
class Regions {
 public:
  Regions(LoweringContext& context, Op seed)
      : context_(context), seed_(seed), latest_(context.latest) {}

  Op error_word() const {
    return context_.error_word ? context_.error_word : context_.builder.integer(0, DType::kI32);
  }

  // `stream` tells this run's random keys from every other's.
  Ops run(const Body& body, Ops inputs, const Ops& closure, Op stream) {
    constexpr int64_t kMostKeys = int64_t{1} << 24;
    hlo::Builder& builder = context_.builder;
    inputs.insert(inputs.end(), closure.begin(), closure.end());
    Ops keys;
    while (keys.size() < body.computation->parameters.size()) {
      const Op place = stream * builder.integer(kMostKeys) + builder.integer(std::ssize(keys));
      keys.push_back(bitcast(split_mix(bitcast(seed_, DType::kU64), bitcast(place, DType::kU64)),
                             DType::kI64));
    }
    const bool was_in_loop = std::exchange(builder.is_in_users_loop, true);
    context_.latest = {};
    Ops results = body.computation->lower(context_, inputs, keys);
    builder.is_in_users_loop = was_in_loop;
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = reshape(results[i], body.computation->outputs[i].type.dims);
    return results;
  }

  Ops leave(Ops state) {
    context_.error_word = context_.errors.empty() ? Op() : state.back();
    context_.latest = latest_;
    state.pop_back();
    return state;
  }

 private:
  LoweringContext& context_;
  Op seed_;
  Op latest_;
};

PrimitivePtr over_bodies(Primitive primitive, const std::vector<Body>& bodies, int64_t runs,
                         CacheKey key) {
  for (const Body& body : bodies) {
    primitive.multiplications +=
        runs * std::ssize(body.computation->graph.nodes) * kMultiplicationsPerNode;
    account_for_body(primitive, *body.computation, runs);
    key.push_back(static_cast<int64_t>(body.arguments));
    append_list(key, body.computation->content());
  }
  return intern(std::move(primitive), std::move(key));
}

std::vector<Geometry> results_like(const Body& body) {
  std::vector<Geometry> results;
  for (const Computation::Output& output : body.computation->outputs)
    results.push_back(Geometry::contiguous(output.type));
  return results;
}

Ops starts_of_row(Op array, Op row) {
  Ops starts(array.rank(), row.builder().integer(0));
  starts[0] = row;
  return starts;
}

Op row_at(Op array, Op row) {
  const Dims rest = pick(array.dims(), range(1, array.rank()));
  return reshape(dynamic_slice(array, starts_of_row(array, row), joined({1}, rest)), rest);
}

}  // namespace

PrimitivePtr scan_primitive(const Body& body, std::vector<Geometry> operands, size_t carries,
                            bool is_reversed) {
  const int64_t length = operands.at(carries).sizes.at(0);
  std::vector<Geometry> results = results_like(body);
  for (Geometry& each : std::span(results).subspan(carries))
    each = Geometry::contiguous({each.dtype, joined({length}, each.sizes)});
  const auto lower = [=](LoweringContext& context, const Ops& given, const Ops& /*scalars*/) {
    hlo::Builder& builder = context.builder;
    Regions regions(context, given.back());
    Ops state = part_of(given, 0, carries);
    for (const Geometry& stacked : std::span(results).subspan(carries))
      state.push_back(full(builder, stacked.type(), 0));
    state.push_back(regions.error_word());
    return regions.leave(
        hlo::for_loop(builder.integer(length), state, [&](Op count, const Ops& now) {
          const Op row = is_reversed ? builder.integer(length - 1) - count : count;
          Ops arguments = part_of(now, 0, carries);
          for (Op sequence : part_of(given, carries, body.arguments - carries))
            arguments.push_back(row_at(sequence, row));
          context.error_word = now.back();
          Ops next = regions.run(body, arguments,
                                 part_of(given, body.arguments, body.closure_size()), row);
          for (size_t i = carries; i < next.size(); ++i)
            next[i] =
                dynamic_update_slice(now[i], keep_axes(next[i], {0}), starts_of_row(now[i], row));
          next.push_back(regions.error_word());
          return next;
        }));
  };
  return over_bodies(
      {.name = "scan", .operands = std::move(operands), .results = results, .lower = lower}, {body},
      length, {static_cast<int64_t>(carries), is_reversed ? 1 : 0});
}

PrimitivePtr while_primitive(const Body& condition, const Body& body,
                             std::vector<Geometry> operands) {
  const auto lower = [=](LoweringContext& context, const Ops& given, const Ops& /*scalars*/) {
    hlo::Builder& builder = context.builder;
    Regions regions(context, given.back());
    const size_t carries = body.arguments;
    const Ops closure = part_of(given, carries + condition.closure_size(), body.closure_size());
    // The state is the carries, whether to go on, a count of the bodies' runs, and the error word.
    const auto decided = [&](Ops state, Op runs) {
      const Op goes_on =
          regions.run(condition, state, part_of(given, carries, condition.closure_size()), runs)[0];
      state.insert(state.end(),
                   {reshape(convert(goes_on, DType::kBool), {}), runs + 1, regions.error_word()});
      return state;
    };
    const auto step = [&](const Ops& now) {
      const Op runs = now[carries + 1];
      context.error_word = now.back();
      if (builder.target.polls_for_interrupts) {
        // Its operand keeps the call inside the loop.
        context.raise_later(
            hlo::custom_call({runs}, {kInterruptFunction, {}, {{DType::kBool, {}}}})[0],
            std::make_exception_ptr(std::runtime_error("while_loop: it was interrupted")));
      }
      return decided(regions.run(body, part_of(now, 0, carries), closure, runs), runs + 1);
    };
    // After bad data the condition might never become false.
    const auto goes_on = [&](const Ops& now) { return now[carries] & eq(now.back(), 0); };
    return part_of(regions.leave(hlo::while_loop(
                       decided(part_of(given, 0, carries), builder.integer(0)), goes_on, step)),
                   0, carries);
  };
  return over_bodies({.name = "while_loop",
                      .operands = std::move(operands),
                      .results = results_like(body),
                      .lower = lower},
                     {condition, body}, kManyIterations, {});
}

PrimitivePtr branch_primitive(const Body& if_true, const Body& if_false,
                              std::vector<Geometry> operands) {
  const std::vector<Geometry> results = results_like(if_true);
  const auto lower = [=](LoweringContext& context, const Ops& given, const Ops& /*scalars*/) {
    hlo::Builder& builder = context.builder;
    Regions regions(context, given.back());
    const Op earlier_word = regions.error_word();
    const auto region_of = [&](const Body& body, size_t closure_start) {
      const auto run = [&](const Ops& /*none*/) {
        context.error_word = earlier_word;
        Ops made =
            regions.run(body, part_of(given, 1, body.arguments),
                        part_of(given, closure_start, body.closure_size()), builder.integer(0));
        made.push_back(regions.error_word());
        return made;
      };
      return builder.region({}, run, true);
    };
    std::vector<Type> types;
    for (const Geometry& result : results) types.push_back(result.type());
    types.push_back(earlier_word.type());
    const Op predicate = reshape(convert(given[0], DType::kBool), {});
    const std::string first = region_of(if_true, 1 + if_true.arguments);
    const std::string second = region_of(if_false, 1 + if_true.computation->inputs.size());
    return regions.leave(
        builder.emit_many("stablehlo.if", {predicate}, types, "", first + ", " + second));
  };
  return over_bodies(
      {.name = "cond", .operands = std::move(operands), .results = results, .lower = lower},
      {if_true, if_false}, 1, {});
}

PrimitivePtr raw_primitive(const RawOp& op, std::vector<Geometry> operands,
                           const std::vector<Type>& results) {
  Primitive primitive{.name = op.name, .operands = std::move(operands)};
  for (const Type& type : results) primitive.results.push_back(Geometry::contiguous(type));
  primitive.lower = [=](LoweringContext& context, const Ops& given, const Ops& /*scalars*/) {
    context.builder.add_functions(op.functions);
    return context.builder.emit_many(op.name, given, results, op.attributes);
  };
  if (op.has_side_effect)
    primitive.effect = {.abandon = [](const std::string&, std::span<const Scalar>) {},
                        .has_peers = false};
  CacheKey key;
  append_list(key, op.attributes);
  append_list(key, op.functions);
  return intern(std::move(primitive), std::move(key));
}

}  // namespace torch_pjrt::ir
