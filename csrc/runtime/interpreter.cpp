#include "runtime/interpreter.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <unordered_map>

#include "base/text.h"
#include "runtime/cost.h"
#include "runtime/destinations.h"

namespace torch_pjrt::runtime {
namespace {

using ir::Node;
using ir::Ref;

class Interpreter {
 public:
  Interpreter(const ir::Computation& computation, std::span<const Argument> arguments,
              std::vector<ir::Scalar> parameters, Interpretation how,
              const compile::Compiler& compiler, StageCache& stages)
      : computation_(computation),
        graph_(computation.graph),
        parameters_(std::move(parameters)),
        how_(std::move(how)),
        compiler_(compiler),
        client_(compiler.client),
        stages_(stages),
        lifetimes_(computation),
        destinations_(plan_destinations(computation, lifetimes_, how_.compiled)),
        results_(graph_.result_count) {
    slots_.reserve(lifetimes_.size());
    for (size_t i = 0; i < arguments.size(); ++i)
      slots_.push_back({arguments[i].buffer, &computation.inputs[i].type, arguments[i].is_owned});
    for (const Node& node : graph_.nodes) {
      for (const ir::Geometry& result : node.primitive->results)
        slots_.push_back({&results_[slots_.size() - arguments.size()], &result.stored, true});
    }
    for (const auto& [ref, type, sharding] : computation.outputs) slot(ref).type = &type;
    for (Ref i = 0; i < std::ssize(arguments); ++i)
      slot(~i).is_promised = computation.inputs[i].donated_to.has_value();
  }

  std::optional<Outcome> run(const InterpreterHooks& hooks, bool may_wait) {
    try {
      return run_nodes(hooks, may_wait);
    } catch (const std::exception& error) {
      // Their work goes on in the background, in buffers that are about to be freed.
      for (const Unfinished& each : unfinished_) abandon(*each.node, error.what());
      throw;
    }
  }

 private:
  struct Slot {
    pjrt::Buffer* buffer;
    const Type* type;
    bool is_owned;
    // Whether an async node is still to fill it.
    bool is_unfinished = false;
    // Whether its buffer is kept for an output, unless a node overwrites it first.
    bool is_promised = false;
    // How many async nodes are still reading it.
    int readers = 0;
  };
  struct Unfinished {
    const Node* node;
    std::function<void()> finish;
    std::function<bool()> finishes_soon;
    std::span<const Ref> reads;
  };

  std::optional<Outcome> run_nodes(const InterpreterHooks& hooks, bool may_wait) {
    static Counter& interpreted = counter("InterpretedOps");
    std::shared_ptr<void> entered;
    while (position_ < graph_.nodes.size()) {
      const bool is_compiled = compiled_ranges_run_ < how_.compiled.size() &&
                               how_.compiled[compiled_ranges_run_].begin == position_;
      const NodeRange range =
          is_compiled ? how_.compiled[compiled_ranges_run_] : NodeRange{position_, position_ + 1};
      if (!may_wait && reads_unfinished(range) && !all_finish_soon()) return std::nullopt;
      // Effects only move bytes, so a lone collective is spared this.
      if (!entered && !graph_.nodes[position_].primitive->has_effect()) entered = hooks.enter();
      if (is_compiled) {
        ++compiled_ranges_run_;
        run_compiled(range, how_.verifies);
        if (how_.verifies) verify(range, hooks);
      } else if (evaluate(position_)) {
        interpreted.fetch_add(1, std::memory_order_relaxed);
      } else {
        run_compiled(range, false);
      }
      position_ = range.end;
      free_dead_values(range);
    }
    if (!may_wait && !all_finish_soon()) return std::nullopt;
    while (!unfinished_.empty()) finish(unfinished_.begin());
    return Outcome{take_outputs(), bad_data_};
  }

  std::span<const Node> nodes_in(NodeRange range) const {
    return std::span(graph_.nodes).subspan(range.begin, range.end - range.begin);
  }

  bool reads_unfinished(NodeRange range) {
    return std::ranges::any_of(nodes_in(range), [&](const Node& node) {
      return std::ranges::any_of(graph_.operands_of(node),
                                 [&](Ref ref) { return slot(ref).is_unfinished; });
    });
  }

  bool all_finish_soon() const {
    return std::ranges::all_of(unfinished_,
                               [](const Unfinished& each) { return each.finishes_soon(); });
  }

  void abandon(const Node& node, const std::string& reason) const {
    std::vector<ir::Scalar> scalars;
    for (const ir::Scalar& scalar : graph_.scalars_of(node)) scalars.push_back(value_of(scalar));
    node.primitive->abandon(reason, scalars);
  }

  // Whether the value may be overwritten or freed from `position` on.
  bool is_free_at(Ref ref, size_t position) {
    return lifetimes_.is_dead_at(ref, position) && slot(ref).readers == 0;
  }

  void free_if_dead(Ref ref) {
    const Slot& each = slot(ref);
    if (each.is_owned && !each.is_unfinished && !each.is_promised && is_free_at(ref, position_))
      each.buffer->reset();
  }

  Slot& slot(Ref ref) { return slots_[lifetimes_.index_of(ref)]; }

  Slot& finished(Ref ref) {
    if (slot(ref).is_unfinished) {
      finish(std::ranges::find_if(unfinished_,
                                  [&](const auto& each) { return ref < each.node->end_result(); }));
    }
    return slot(ref);
  }

  void finish(const std::deque<Unfinished>::iterator& started) {
    started->finish();
    for (Ref ref = started->node->first_result; ref < started->node->end_result(); ++ref)
      slot(ref).is_unfinished = false;
    for (Ref ref : started->reads) {
      --slot(ref).readers;
      free_if_dead(ref);
    }
    unfinished_.erase(started);
  }

  ir::Scalar value_of(const ir::Scalar& scalar) const {
    if (!scalar.parameter) return {scalar.bits, scalar.dtype};
    return {parameters_[*scalar.parameter].bits, scalar.dtype, true, *scalar.parameter + 1};
  }

  // Its lists last until the next call.
  ir::Evaluation prepare(size_t position, std::span<pjrt::Buffer> results, bool may_overwrite) {
    const Node& node = graph_.nodes[position];
    const std::span<const Ref> refs = graph_.operands_of(node);
    const std::span<const ir::Scalar> scalars = graph_.scalars_of(node);
    operands_.clear();
    for (size_t i = 0; i < refs.size(); ++i) {
      const Slot& source = finished(refs[i]);
      const ir::Geometry& view = node.primitive->operands[i];
      // Looking for a second use among many operands would take quadratic time.
      const bool is_spare = may_overwrite && source.is_owned && refs.size() <= 16 &&
                            is_free_at(refs[i], position + 1) &&
                            view.extent == source.type->bytes() &&
                            std::ranges::count(refs, refs[i]) == 1;
      operands_.push_back(
          {client_.map(*source.buffer) + value_of(scalars[i]).bits * size_of(view.dtype),
           is_spare ? source.buffer : nullptr});
    }
    scalars_.clear();
    for (const ir::Scalar& scalar : scalars.subspan(refs.size()))
      scalars_.push_back(value_of(scalar));
    return {node.primitive->operands, node.primitive->results, operands_, scalars_, results,
            compiler_.options.target, is_after_bad_data_};
  }

  // The buffer that is meant for a result, if it is still there and free from `position` on.
  pjrt::Buffer take_donation(Ref result, size_t position) {
    const Ref donor = destinations_[result].donor;
    if (donor == ir::kNoRef || !is_free_at(donor, position) || !*slot(donor).buffer) return {};
    client_.map(*slot(donor).buffer);
    return slot(donor).buffer->reuse();
  }

  // Where a result is to be written, if that is planned and free.
  pjrt::Buffer destination(Ref result, size_t position) {
    if (results_[result]) return std::move(results_[result]);
    const Ref joined = destinations_[result].joined;
    if (joined == ir::kNoRef) return take_donation(result, position);
    if (!results_[joined]) results_[joined] = take_donation(joined, position);
    if (!results_[joined]) return {};
    std::byte* const data = results_[joined].data() + destinations_[result].place;
    return {data, pjrt::Buffer::Owner(data, [](void* /*borrowed*/) {})};
  }

  bool evaluate(size_t position) {
    const Node& node = graph_.nodes[position];
    if (!node.primitive->evaluate) return false;
    const ScopedCost cost(Cost::kInterpreted, node.site);
    for (Ref ref = node.first_result; ref < node.end_result(); ++ref)
      results_[ref] = destination(ref, position);
    ir::Evaluation call = prepare(
        position, std::span(results_).subspan(node.first_result, node.primitive->results.size()),
        true);
    if (!node.primitive->evaluate(call)) return false;
    if (!call.finish) {
      for (Ref ref = node.first_result; ref < node.end_result(); ++ref) {
        // The node has read the donated buffer, and could not write into it at the same time.
        if (pjrt::Buffer donated = take_donation(ref, position + 1)) {
          std::memcpy(donated.data(), results_[ref].data(), slot(ref).type->bytes());
          results_[ref] = std::move(donated);
        }
      }
      return true;
    }
    for (Ref ref = node.first_result; ref < node.end_result(); ++ref)
      slot(ref).is_unfinished = true;
    const auto reads = call.reads_until_finish ? graph_.operands_of(node) : std::span<const Ref>();
    for (Ref ref : reads) ++slot(ref).readers;
    unfinished_.push_back({&node, std::move(call.finish), std::move(call.finishes_soon), reads});
    return true;
  }

  // With `keeps_all`, every result is an output of the stage, and no input is given up.
  void run_compiled(NodeRange range, bool keeps_all) {
    const Ref first = graph_.nodes[range.begin].first_result;
    ir::Computation stage;
    std::vector<Argument> arguments;
    std::unordered_map<Ref, Ref> inputs;
    std::vector<Ref> operands;
    for (const Node& node : nodes_in(range)) {
      operands.clear();
      for (Ref ref : graph_.operands_of(node)) {
        if (ref >= first) {
          operands.push_back(ref - first);
          continue;
        }
        const auto [input, is_new] = inputs.try_emplace(ref, ~static_cast<Ref>(inputs.size()));
        operands.push_back(input->second);
        if (!is_new) continue;
        const Slot& source = finished(ref);
        stage.inputs.push_back({*source.type});
        arguments.push_back(
            {source.buffer, !keeps_all && source.is_owned && is_free_at(ref, range.end)});
      }
      scalars_.clear();
      for (const ir::Scalar& scalar : graph_.scalars_of(node)) scalars_.push_back(value_of(scalar));
      stage.graph.append(node.primitive, operands, scalars_, node.site);
    }
    for (Ref ref = 0; ref < stage.graph.result_count; ++ref) {
      if (!keeps_all && lifetimes_.is_dead_at(first + ref, range.end)) continue;
      const Slot& made = slot(first + ref);
      const auto donor = inputs.find(destinations_[first + ref].donor);
      if (donor != inputs.end() && arguments[~donor->second].is_owned)
        stage.inputs[~donor->second].donated_to = stage.outputs.size();
      stage.outputs.push_back({ref, *made.type});
    }
    if (stage.outputs.empty()) return;
    const std::vector<Ref> made = stage.output_refs();
    Outcome outcome = stages_.run(std::move(stage), arguments);
    for (size_t i = 0; i < made.size(); ++i)
      results_[first + made[i]] = std::move(outcome.outputs[i]);
    note_bad_data(outcome.bad_data);
  }

  // Each node is evaluated on XLA's operands, so that rounding does not build up.
  void verify(NodeRange range, const InterpreterHooks& hooks) {
    for (size_t position = range.begin; position < range.end && !is_after_bad_data_; ++position) {
      const Node& node = graph_.nodes[position];
      std::vector<pjrt::Buffer> second_opinion(node.primitive->results.size());
      ir::Evaluation call = prepare(position, second_opinion, false);
      if (!node.primitive->evaluate || !node.primitive->evaluate(call)) continue;
      ++counter("VerifiedOps");
      std::vector<std::byte*> compiled;
      for (Ref ref = node.first_result; ref < node.end_result(); ++ref)
        compiled.push_back(client_.map(results_[ref]));
      if (const std::optional<std::string> difference = hooks.compare(call, compiled)) {
        note_bad_data(std::make_exception_ptr(
            std::runtime_error(str_cat("the executors disagree on ", node.primitive->name,
                                       at_site(node.site), ": ", *difference))));
      }
    }
  }

  void note_bad_data(const std::exception_ptr& error) {
    if (!bad_data_) bad_data_ = error;
    is_after_bad_data_ = is_after_bad_data_ || error;
  }

  void free_dead_values(NodeRange range) {
    for (const Node& node : nodes_in(range)) {
      for (Ref ref : graph_.operands_of(node)) free_if_dead(ref);
      for (Ref ref = node.first_result; ref < node.end_result(); ++ref) free_if_dead(ref);
    }
  }

  std::vector<pjrt::Buffer> take_outputs() {
    std::vector<pjrt::Buffer> outputs;
    outputs.reserve(computation_.outputs.size());
    for (const auto& [ref, type, sharding] : computation_.outputs) {
      outputs.push_back(std::move(results_[ref]));
      client_.set_type(outputs.back(), type);
      outputs.back().count_in(client_.memory(), type.bytes());
    }
    return outputs;
  }

  const ir::Computation& computation_;
  const ir::Graph& graph_;
  std::vector<ir::Scalar> parameters_;
  Interpretation how_;
  const compile::Compiler& compiler_;
  const pjrt::Client& client_;
  StageCache& stages_;
  Lifetimes lifetimes_;
  std::vector<Destination> destinations_;
  std::vector<pjrt::Buffer> results_;
  std::vector<Slot> slots_;
  std::deque<Unfinished> unfinished_;
  std::exception_ptr bad_data_;
  bool is_after_bad_data_ = how_.is_after_bad_data;
  size_t position_ = 0;
  size_t compiled_ranges_run_ = 0;
  // Kept between nodes to spare the allocations.
  std::vector<ir::Evaluation::Operand> operands_;
  std::vector<ir::Scalar> scalars_;
};

}  // namespace

Run interpret(const ir::Computation& computation, std::span<const Argument> arguments,
              std::vector<ir::Scalar> parameters, Interpretation how,
              const compile::Compiler& compiler, StageCache& stages,
              const InterpreterHooks& hooks) {
  const auto interpreter = std::make_shared<Interpreter>(
      computation, arguments, std::move(parameters), std::move(how), compiler, stages);
  return [interpreter, &hooks](bool may_wait) { return interpreter->run(hooks, may_wait); };
}

}  // namespace torch_pjrt::runtime
