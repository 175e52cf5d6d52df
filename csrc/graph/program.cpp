#include "graph/program.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "base/process.h"
#include "base/text.h"
#include "base/timeline.h"
#include "graph/metrics.h"
#include "hlo/arrays.h"

namespace torch_pjrt::graph {
namespace {

void release_donated(const Cut& cut) {
  static Counter& donated = counter("DonatedInputs");
  static Counter& overwritten = counter("DonatedUnreadInputs");
  static Counter& bytes = counter("DonatedBytes");
  for (const Cut::Input& input : cut.inputs) {
    if (!input.donated_to) continue;
    ++(input.read ? donated : overwritten);
    bytes += input.value->type->bytes();
    input.value->buffer.reset();
  }
}

}  // namespace

ScalarPlan::ScalarPlan(const std::vector<Scalar>& scalars, const ScalarPlan* earlier) {
  // Relatives share an input if they are equal now and were treated alike before.
  using Kinship = std::tuple<uint32_t, DType, int64_t, std::optional<size_t>, int64_t>;
  std::map<Kinship, size_t> shared;
  for (size_t i = 0; i < scalars.size(); ++i) {
    const Scalar& scalar = scalars[i];
    const Use before = earlier != nullptr ? earlier->uses_[i] : Use{.constant = scalar.bits};
    if (!scalar.moves && !before.input && before.constant == scalar.bits) {
      uses_.push_back(before);
      continue;
    }
    size_t input = sources_.size();
    if (scalar.family != 0) {
      const Kinship kin{scalar.family, scalar.dtype, scalar.bits, before.input, before.constant};
      input = shared.try_emplace(kin, input).first->second;
    }
    if (input == sources_.size()) sources_.push_back(i);
    uses_.push_back({.input = input});
  }
}

bool ScalarPlan::fits(const std::vector<Scalar>& scalars) const {
  for (size_t i = 0; i < scalars.size(); ++i) {
    if (!fits(scalars, i)) return false;
  }
  return true;
}

bool ScalarPlan::fits(const std::vector<Scalar>& scalars, size_t position) const {
  const Use& use = uses_[position];
  return scalars[position].bits == (use.input ? scalars[sources_[*use.input]].bits : use.constant);
}

ProgramText write_program(const Cut& cut, const ScalarPlan& plan, const CompileOptions& options) {
  const std::vector<Scalar>& scalars = cut.graph.scalars;
  Emission emission;
  emission.builder.host_kernels = options.host_kernels;
  emission.source_lines = options.source_lines;
  hlo::Builder& builder = emission.builder;
  hlo::Ops inputs;
  for (const Cut::Input& input : cut.inputs) {
    inputs.push_back(builder.parameter(*input.value->type, input.donated_to));
  }
  hlo::Ops moving;
  for (size_t source : plan.sources()) {
    moving.push_back(builder.parameter({scalars[source].dtype, {}}));
  }
  const auto scalar_at = [&](size_t position) {
    const std::optional<size_t> input = plan.input_for(position);
    return input ? moving[*input] : constant_of(builder, scalars[position]);
  };
  std::vector<Ref> refs;
  for (const Cut::Output& output : cut.outputs) refs.push_back(output.ref);
  hlo::Ops results = cut.graph.emit(emission, inputs, scalar_at, refs);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = reshape(results[i], cut.outputs[i].value->type->dims);
  }
  if (emission.error_word) results.push_back(emission.error_word);
  return {builder.finish(results), std::move(emission.errors)};
}

Program::Program(const Compiler& compiler, const Cut& cut, ScalarPlan plan, int64_t number)
    : number_(number), plan_(std::move(plan)), scalar_inputs_(plan_.sources().size()) {
  const Stopwatch stopwatch;
  ProgramText text = write_program(cut, plan_, compiler.options);
  errors_ = std::move(text.errors);
  try {
    Compiler::Compiled compiled = compiler.compile(text.stablehlo);
    executable_ = std::move(compiled.executable);
    is_from_disk_ = compiled.is_from_disk;
  } catch (const pjrt::Error& error) {
    throw pjrt::Error(cat("XLA failed to compile a program of ", cut.graph.nodes.size(),
                          " ops, ending in ", cut.graph.nodes.back().pattern->name, ": ",
                          error.what()));
  }
  bytes_needed_ = compiler.client.scratch_bytes(executable_);
  metric("ScratchBytes").add(bytes_needed_);
  for (const Cut::Output& output : cut.outputs) bytes_needed_ += output.value->type->bytes();
  for (const Cut::Input& input : cut.inputs) {
    if (input.donated_to) bytes_needed_ -= input.value->type->bytes();
  }
  const int64_t nanoseconds = stopwatch.nanoseconds();
  seconds_to_make_ = static_cast<double>(nanoseconds) / 1e9;
  if (!is_from_disk_) {
    metric(cut.cause.kind == Cause::kEager ? "EagerOpCompileTime" : "CompileTime").add(nanoseconds);
  }
  ++counter("CreateCompileHandles");
  metric("InputOutputAliasCount")
      .add(std::ranges::count_if(
          cut.inputs, [](const Cut::Input& input) { return input.read && input.donated_to; }));
}

Program::Outcome Program::run(const pjrt::Client& client, const Cut& cut) {
  static Metric& execute_time = metric("ExecuteTime");
  static Metric& eager_execute_time = metric("EagerOpExecuteTime");
  static Metric& graph_size = metric("TensorsGraphSize");
  static Counter& buffers = counter("CreateDataHandles");
  const std::string number = std::to_string(number_);
  const ScopedSpan span(Row::kDevice, "run program ", number);
  const Stopwatch stopwatch;
  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(cut.inputs.size() + scalar_inputs_.size());
  for (const Cut::Input& input : cut.inputs) arguments.push_back(input.value->buffer.get());
  for (size_t i = 0; i < scalar_inputs_.size(); ++i) {
    const Scalar& scalar = cut.graph.scalars[plan_.sources()[i]];
    ScalarInput& input = scalar_inputs_[i];
    if (!input.buffer || input.bits != scalar.bits) {
      input = {scalar.bits, client.upload(&scalar.bits, {scalar.dtype, {}})};
    }
    arguments.push_back(input.buffer.get());
  }
  const size_t output_count = cut.outputs.size() + (errors_.empty() ? 0 : 1);
  Outcome outcome{.outputs = client.execute(executable_, arguments, output_count)};
  if (!errors_.empty()) {
    int32_t word = 0;
    client.download(outcome.outputs.back(), {DType::kI32, {}}, 0,
                    std::as_writable_bytes(std::span(&word, 1)));
    outcome.outputs.pop_back();
    if (word != 0) outcome.bad_data = errors_.at(word - 1);
  }
  (cut.cause.kind == Cause::kEager ? eager_execute_time : execute_time)
      .add(stopwatch.nanoseconds());
  buffers += std::ssize(cut.outputs);
  graph_size.add(std::ssize(cut.graph.nodes));
  release_donated(cut);
  for (size_t i = 0; i < cut.outputs.size(); ++i) {
    pjrt::count_as_used(outcome.outputs[i], cut.outputs[i].value->type->bytes());
  }
  return outcome;
}

void ProgramCache::evict_oldest() {
  entries_.erase(std::ranges::min_element(entries_, {},
                                          [](const auto& entry) { return entry.second.last_use; }));
}

// The CPU plugin maps three regions of memory for each of a program's kernels, and crashes when
// Linux allows the process no more. That can take as few as thirty large programs.
void ProgramCache::make_room_for_code(const Cut& cut) {
  constexpr int64_t kMostPerOp = 64;
  const auto count_spare = [] {
    const auto [used, limit] = count_mappings();
    return limit * 2 / 3 - used;
  };
  if (spare_mappings_ <= 0) {
    while ((spare_mappings_ = count_spare()) <= 0 && !entries_.empty()) {
      for (size_t count = entries_.size() / 8 + 1; count > 0; --count) evict_oldest();
    }
  }
  for (const Node& node : cut.graph.nodes) spare_mappings_ -= kMostPerOp * node.pattern->length;
}

Program& ProgramCache::program_for(const Cut& cut) {
  static Counter& hits = counter("CachedCompile");
  static Counter& misses = counter("UncachedCompile");
  Words key = cut.key();
  const auto found = entries_.find(key);
  const ScalarPlan* earlier = found == entries_.end() ? nullptr : &found->second.program.plan();
  if (earlier != nullptr && earlier->fits(cut.graph.scalars)) {
    ++hits;
    found->second.last_use = ++uses_;
    return found->second.program;
  }
  ScalarPlan plan(cut.graph.scalars, earlier);
  make_room_for_code(cut);
  Entry entry{Program(compiler_, cut, std::move(plan), made_ + 1), ++uses_};
  ++made_;
  ++(entry.program.is_from_disk() ? hits : misses);
  if (entries_.size() >= capacity_) evict_oldest();
  return entries_.insert_or_assign(std::move(key), std::move(entry)).first->second.program;
}

}  // namespace torch_pjrt::graph
