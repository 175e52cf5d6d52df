#include "compile/partitioning.h"

#include <algorithm>
#include <utility>

#include "base/metrics.h"
#include "base/text.h"
#include "base/timeline.h"
#include "compile/inlining.h"
#include "hlo/arrays.h"
#include "hlo/elementwise.h"
#include "hlo/partitioning.h"
#include "pjrt/optimized_program.h"

namespace torch_pjrt::compile {
namespace {

using hlo::Op;
using hlo::Ops;
using Marking = ir::Primitive::Marking;

// Which values are of a manual region: those that are computed from one that is.
class ManualValues {
 public:
  explicit ManualValues(const ir::Computation& computation) : computation_(computation) {
    for (const ir::Node& node : computation.graph.nodes) {
      const Marking marking = node.primitive->marking;
      const bool reads_one = std::ranges::any_of(computation.graph.operands_of(node),
                                                 [&](ir::Ref ref) { return has(ref); });
      if (reads_one && marking != Marking::kNone && marking != Marking::kFromShard) {
        throw std::invalid_argument(
            str_cat(node.primitive->name, at_site(node.site),
                    ": expected a whole tensor, got one of a manual region"));
      }
      results_.resize(node.end_result(),
                      marking == Marking::kToShard || (reads_one && marking == Marking::kNone));
    }
  }

  bool has(ir::Ref ref) const {
    return ir::is_input(ref) ? computation_.inputs[~ref].sharding.is_manual() : results_[ref];
  }

  // Whether the node takes shards.
  bool takes_them(const ir::Node& node) const {
    const Marking marking = node.primitive->marking;
    return marking == Marking::kFromShard || (marking == Marking::kNone && has(node.first_result));
  }

 private:
  const ir::Computation& computation_;
  std::vector<bool> results_;
};

// Writes a computation whose inputs have shardings. Outside a program, a manual value passes for a
// replicated one, although each device has its own.
class PartitionedFunction {
 public:
  using Watch = std::function<void(size_t position, const Ops& operands)>;

  PartitionedFunction(const ir::Computation& computation, const CompileOptions& options,
                      size_t packed_count)
      : context(computation.suited(options.target)),
        manual(computation),
        computation_(computation) {
    for (const auto& [type, donated_to, sharding] : computation.inputs) {
      const Sharding declared = sharding.is_manual() ? Sharding() : sharding;
      const Op array = context.builder.parameter(type, donated_to, &declared);
      arrays_.push_back(sharding.is_manual() ? to_shard(array, {}) : array);
    }
    numbers_ = add_parameters(context.builder, computation, packed_count);
  }

  // `before` sees each node's operands, and `after` its results.
  Ops lower(const Watch& before, const Watch& after) {
    const auto lower_node = [&](size_t position, Ops operands, Ops scalars) {
      const ir::Node& node = computation_.graph.nodes[position];
      hlo::Builder& builder = context.builder;
      builder.locate(std::to_string(position), "", 0);
      if (manual.takes_them(node)) {
        for (size_t i = 0; i < operands.size(); ++i) {
          if (!manual.has(computation_.graph.operands_of(node)[i]))
            operands[i] = to_shard(operands[i], {});
        }
        for (Op& scalar : scalars) {
          if (!scalar.is_constant()) scalar = to_shard(scalar, {});
        }
        builder.is_in_manual_region = true;
      }
      // A fence must not tie a manual value to another.
      if (std::exchange(was_manual_, false)) context.latest = {};
      before(position, operands);
      const Ops results = node.primitive->lower(context, operands, scalars);
      after(position, results);
      was_manual_ = manual.has(node.first_result);
      builder.is_in_manual_region = false;
      return results;
    };
    return computation_.lower_by(lower_node, context, arrays_, numbers_);
  }

  ir::LoweringContext context;
  const ManualValues manual;

 private:
  const ir::Computation& computation_;
  Ops arrays_;
  Ops numbers_;
  bool was_manual_ = false;
};

// Has the partitioner divide a function, and tells what it made of some values.
//
// Each is returned only if a condition holds, which XLA finds to be false after it has worked out
// the shardings. So nothing is left to compile.
std::vector<Sharding> probe(hlo::Builder& builder, const Ops& wanted, const Compiler& prober) {
  const ScopedSpan span(Row::kDevice, "propagate shardings");
  ++counter("ShardingProbes");
  pjrt::Partitioning partitioning{std::vector<bool>(builder.parameter_count())};
  const Op zero = builder.integer(0, DType::kI32);
  const Op never = ne(builder.emit("stablehlo.popcnt", {zero}, zero.type()), zero);
  Ops results;
  Dims ranks;
  // A broadcast of the condition would be shared, and tie together values of one shape.
  for (Op value : wanted) {
    results.push_back(builder.emit("stablehlo.select",
                                   {never, value, builder.parameter(value.type())}, value.type()));
    ranks.push_back(value.rank());
  }
  partitioning.inferred_parameters.resize(builder.parameter_count(), true);
  const pjrt::Client& client = prober.client;
  // It takes the algebraic simplifier to drop the results, and no value is ever computed.
  pjrt::Options overrides = prober.options.overrides;
  overrides.erase("xla_disable_hlo_passes");
  return pjrt::result_shardings(
      client.optimized_program(client.compile_for(prober.devices.ids(), builder.finish(results),
                                                  overrides, partitioning)),
      ranks);
}

class Planner {
 public:
  Planner(const ir::Computation& whole, const CompileOptions& options)
      : whole_(inline_calls(whole, 0)),
        options_(options),
        stages_(divide_inlined(whole_, options)) {
    shardings_.resize(stages_.slot_types.size());
    for (size_t i = 0; i < whole_.inputs.size(); ++i) shardings_[i] = whole_.inputs[i].sharding;
  }

  Stages plan(const Compiler& prober) && {
    choose_shardings(prober);
    for (Stage& stage : stages_.stages) pin(stage);
    for (size_t slot = 0; slot < shardings_.size(); ++slot)
      stages_.slot_bytes[slot] = shardings_[slot].shard_type(stages_.slot_types[slot]).bytes();
    return std::move(stages_);
  }

 private:
  // An array between stages is free to keep the axes that it was computed with.
  std::vector<bool> slots_of_fixed_type() const {
    std::vector<bool> is_fixed(stages_.first_between, true);
    is_fixed.resize(shardings_.size());
    for (const Stage& stage : stages_.stages) {
      for (const ir::Computation::Input& input : stage.computation.inputs) {
        if (input.donated_to) is_fixed[stage.writes[*input.donated_to]] = true;
      }
    }
    return is_fixed;
  }

  void choose_shardings(const Compiler& prober) {
    const size_t first = whole_.inputs.size();
    ir::Computation all{whole_.graph, whole_.inputs, {}, whole_.parameters};
    for (ir::Computation::Input& input : all.inputs) input.donated_to.reset();
    for (size_t slot = first; slot < shardings_.size(); ++slot)
      all.outputs.push_back({stages_.slot_refs[slot], stages_.slot_types[slot]});
    CompileOptions plain = for_partitions(prober.options, options_.target.partitions);
    plain.target.has_shard_kernels = false;
    PartitionedFunction function(all, plain, whole_.parameters.size());

    Ops wanted;
    std::vector<size_t> nodes;  // Of those among the first that are wanted for a node.
    const auto want = [&](size_t position, const Ops& values) {
      const ir::Node& node = all.graph.nodes[position];
      if (!options_.target.has_shard_kernels || node.primitive->multiplications == 0 ||
          function.manual.takes_them(node))
        return;
      for (Op value : values) wanted.push_back(before_rearranging(value));
      nodes.resize(wanted.size(), position);
    };
    const Ops made = function.lower(
        want, [&](size_t position, const Ops& results) { want(position, {results[0]}); });

    const std::vector<bool> is_fixed = slots_of_fixed_type();
    std::vector<size_t> slots;  // Of the rest.
    for (size_t slot = first; slot < shardings_.size(); ++slot) {
      const ir::Ref ref = stages_.slot_refs[slot];
      const ir::Primitive& maker = *all.graph.nodes[all.graph.maker_of(ref)].primitive;
      Type& type = stages_.slot_types[slot];
      const bool is_marked =
          maker.marking == Marking::kConstraint || maker.marking == Marking::kFromShard;
      if (!is_fixed[slot] && !is_marked) type.dims = before_reshape(made[slot - first]).dims();
      if (function.manual.has(ref)) {
        shardings_[slot] = Sharding::manual();
      } else if (is_marked && type == maker.results[0].stored) {
        shardings_[slot] = maker.sharding;
        is_pinned_[slot] = true;
      } else {
        wanted.push_back(reshape(made[slot - first], type.dims));
        slots.push_back(slot);
      }
    }
    if (wanted.empty()) return;
    const std::vector<Sharding> found = probe(function.context.builder, wanted, prober);
    for (size_t i = 0; i < nodes.size(); ++i) {
      Stage& stage =
          *std::prev(std::ranges::upper_bound(stages_.stages, nodes[i], {}, &Stage::first_node));
      stage.expectations[nodes[i] - stage.first_node].push_back({wanted[i].dims(), found[i]});
    }
    for (size_t i = 0; i < slots.size(); ++i) shardings_[slots[i]] = found[nodes.size() + i];
  }

  void pin(Stage& stage) {
    ir::Computation& part = stage.computation;
    for (size_t i = 0; i < part.inputs.size(); ++i) {
      const size_t slot = stage.reads[i];
      part.inputs[i].type = stages_.slot_types[slot];
      part.inputs[i].sharding = shardings_[slot];
      const std::optional<size_t> output = part.inputs[i].donated_to;
      if (!output) continue;
      const size_t heir = stage.writes[*output];
      // What replaces a divided array stays divided, or the next step would be another program.
      if (shardings_[slot].is_tiled() && shardings_[heir].is_replicated() && !is_pinned_[heir])
        shardings_[heir] = shardings_[slot];
      if (shardings_[heir] == shardings_[slot]) continue;
      part.inputs[i].donated_to.reset();
      std::erase(stage.donated, slot);
    }
    for (size_t i = 0; i < part.outputs.size(); ++i) {
      part.outputs[i].type = stages_.slot_types[stage.writes[i]];
      part.outputs[i].sharding = shardings_[stage.writes[i]];
    }
  }

  ir::Computation whole_;
  const CompileOptions& options_;
  Stages stages_;
  // Both by slot.
  std::vector<Sharding> shardings_;
  std::vector<bool> is_pinned_ = std::vector<bool>(stages_.slot_types.size());
};

}  // namespace

CompileOptions for_partitions(CompileOptions options, int64_t count) {
  options.target.partitions = count;
  options.target.has_shard_kernels = options.target.cpu_kernels;
  // The partitioner would gather their operands, and devices that got different answers about an
  // interrupt would wait for each other.
  options.target.forbid_custom_calls();
  return options;
}

Stages partition(const ir::Computation& whole, const CompileOptions& options,
                 const Compiler& prober) {
  for (const ir::Node& node : whole.graph.nodes) {
    if (!node.primitive->has_effect()) continue;
    throw std::invalid_argument(
        str_cat(node.primitive->name, at_site(node.site),
                " cannot be in a program with sharded tensors: sync before and after it"));
  }
  return Planner(whole, options).plan(prober);
}

ProgramText write_partitioned(const Stage& stage, const CompileOptions& options,
                              size_t packed_count) {
  const ir::Computation& computation = stage.computation;
  PartitionedFunction function(computation, options, packed_count);
  hlo::Builder& builder = function.context.builder;
  const auto note_expectations = [&](size_t position, const Ops& operands) {
    const auto expected = stage.expectations.find(position);
    if (expected == stage.expectations.end()) return;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Op source = before_rearranging(operands[i]);
      const auto& [dims, sharding] = expected->second[i];
      if (!source.noted_sharding() && source.dims() == dims) source.noted_sharding() = sharding;
    }
    builder.planned_result = expected->second.back();
  };
  Ops results = function.lower(note_expectations,
                               [&](size_t, const Ops&) { builder.planned_result.reset(); });
  std::vector<Sharding> shardings;
  for (size_t i = 0; i < results.size(); ++i) {
    const auto& [ref, type, sharding] = computation.outputs[i];
    results[i] = reshape(results[i], type.dims);
    if (sharding.is_manual()) results[i] = from_shard(results[i], {});
    shardings.push_back(sharding.is_manual() ? Sharding() : sharding);
  }
  if (function.context.error_word) results.push_back(function.context.error_word);
  shardings.resize(results.size());
  return {builder.finish(results, shardings), std::move(function.context.errors),
          builder.kernel_bytes, true};
}

}  // namespace torch_pjrt::compile
