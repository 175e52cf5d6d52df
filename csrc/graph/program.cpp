#include "graph/program.h"

#include <algorithm>
#include <utility>

#include "base/process.h"
#include "base/text.h"
#include "base/timeline.h"
#include "graph/metrics.h"
#include "pjrt/host_memory.h"

namespace torch_pjrt::graph {
namespace {

// The buffers of one run.
class Slots {
 public:
  Slots(const Cut& cut, const std::vector<int64_t>& bytes)
      : cut_(cut), bytes_(bytes), made_(bytes.size() - cut.inputs.size()) {}

  pjrt::Buffer& operator[](size_t slot) {
    return is_input(slot) ? cut_.inputs[slot].value->buffer : made_[slot - cut_.inputs.size()];
  }

  void advance(const Stage& stage, std::vector<pjrt::Buffer> results) {
    for (size_t slot : stage.donated) {
      if (is_input(slot)) count_donation(slot);
      (*this)[slot].reset();
    }
    for (size_t i = 0; i < stage.writes.size(); ++i) {
      pjrt::count_as_used(results[i], bytes_[stage.writes[i]]);
      (*this)[stage.writes[i]] = std::move(results[i]);
    }
    for (size_t slot : stage.finished) {
      if (!is_input(slot) || cut_.inputs[slot].donatable) (*this)[slot].reset();
    }
  }

  std::vector<pjrt::Buffer> take_outputs() {
    made_.resize(cut_.outputs.size());
    return std::move(made_);
  }

 private:
  bool is_input(size_t slot) const { return slot < cut_.inputs.size(); }

  void count_donation(size_t slot) const {
    static Counter& donated = counter("DonatedInputs");
    static Counter& overwritten = counter("DonatedUnreadInputs");
    static Counter& bytes = counter("DonatedBytes");
    ++(cut_.inputs[slot].read ? donated : overwritten);
    bytes += bytes_[slot];
  }

  const Cut& cut_;
  const std::vector<int64_t>& bytes_;
  std::vector<pjrt::Buffer> made_;
};

std::exception_ptr error_in(const pjrt::Client& client, const pjrt::Buffer& error_word,
                            const std::vector<std::exception_ptr>& errors) {
  int32_t word = 0;
  client.download(error_word, {DType::kI32, {}}, 0, std::as_writable_bytes(std::span(&word, 1)));
  return word == 0 ? nullptr : errors.at(word - 1);
}

}  // namespace

Program::Program(Executables& executables, const Cut& cut, ScalarPlan plan, int64_t number)
    : number_(number), plan_(std::move(plan)), scalar_inputs_(plan_.sources().size()) {
  const Stopwatch stopwatch;
  stages_ = divide_into_stages(cut, plan_, executables.compiler().options);
  try {
    executables_ = executables.find_or_compile(stages_.stages);
  } catch (const pjrt::Error& error) {
    throw pjrt::Error(cat("XLA failed to compile a program of ", cut.graph.nodes.size(),
                          " ops, ending in ", cut.graph.nodes.back().pattern->name, ": ",
                          error.what()));
  }
  for (Stage& stage : stages_.stages) std::string().swap(stage.text.stablehlo);
  is_from_disk_ = std::ranges::all_of(
      executables_, [](const Executables::Shared& each) { return !each || each->is_from_disk; });
  measure_memory(executables.compiler().client, cut);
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

void Program::measure_memory(const pjrt::Client& client, const Cut& cut) {
  std::vector<int64_t> bytes = stages_.slot_bytes;
  int64_t growth = 0;
  int64_t most_scratch = 0;
  int64_t between = 0;  // The part of the growth that is no output.
  const auto is_between = [&](size_t slot) {
    return slot >= cut.inputs.size() + cut.outputs.size();
  };
  const auto release = [&](size_t slot) {
    growth -= bytes[slot];
    between -= is_between(slot) ? bytes[slot] : 0;
    bytes[slot] = 0;
  };
  for (size_t i = 0; i < executables_.size(); ++i) {
    const Stage& stage = stages_.stages[i];
    std::ranges::for_each(stage.donated, release);
    for (size_t slot : stage.writes) {
      growth += bytes[slot];
      between += is_between(slot) ? bytes[slot] : 0;
    }
    const int64_t scratch =
        stage.alone ? 0
                    : client.scratch_bytes(executables_[i]->executable) + stage.text.kernel_bytes;
    bytes_needed_ = std::max(bytes_needed_, growth + scratch);
    most_scratch = std::max(most_scratch, between + scratch);
    for (size_t slot : stage.finished) {
      if (is_between(slot)) release(slot);
    }
  }
  metric("ScratchBytes").add(most_scratch);
}

void Program::upload_scalars(const pjrt::Client& client, const Cut& cut) {
  for (size_t i = 0; i < scalar_inputs_.size(); ++i) {
    const Scalar& scalar = cut.graph.scalars[plan_.sources()[i]];
    ScalarInput& input = scalar_inputs_[i];
    if (!input.buffer || input.bits != scalar.bits) {
      input = {scalar.bits, client.upload(&scalar.bits, {scalar.dtype, {}})};
    }
  }
}

std::vector<pjrt::Buffer> Program::run_alone(const Compiler& compiler, const Stage& stage,
                                             const pjrt::Buffer* operand, const Cut& cut) const {
  Alone call{compiler, operand};
  for (const Scalar& scalar : stage.alone_scalars) {
    call.scalars.push_back(scalar.moves ? cut.graph.scalars[plan_.sources()[scalar.bits]].bits
                                        : scalar.bits);
  }
  std::vector<pjrt::Buffer> results;
  results.push_back(stage.alone->run_alone(call));
  return results;
}

Program::Outcome Program::run(const Compiler& compiler, const Cut& cut) {
  const pjrt::Client& client = compiler.client;
  static Metric& execute_time = metric("ExecuteTime");
  static Metric& eager_execute_time = metric("EagerOpExecuteTime");
  static Metric& graph_size = metric("TensorsGraphSize");
  static Counter& buffers = counter("CreateDataHandles");
  const std::string number = std::to_string(number_);
  const ScopedSpan span(Row::kDevice, "run program ", number);
  const Stopwatch stopwatch;
  Slots slots(cut, stages_.slot_bytes);
  Outcome outcome;
  std::vector<PJRT_Buffer*> arguments;
  for (size_t i = 0; i < executables_.size(); ++i) {
    const Stage& stage = stages_.stages[i];
    if (stage.alone) {
      const pjrt::Buffer* operand = stage.reads.empty() ? nullptr : &slots[stage.reads[0]];
      slots.advance(stage, run_alone(compiler, stage, operand, cut));
      continue;
    }
    const std::vector<std::exception_ptr>& errors = stage.text.errors;
    arguments.clear();
    for (size_t slot : stage.reads) arguments.push_back(slots[slot].get());
    for (size_t input : stage.scalars) arguments.push_back(scalar_inputs_[input].buffer.get());
    std::vector<pjrt::Buffer> results = client.execute(
        executables_[i]->executable, arguments, stage.writes.size() + (errors.empty() ? 0 : 1));
    if (!errors.empty() && !outcome.bad_data)
      outcome.bad_data = error_in(client, results.back(), errors);
    slots.advance(stage, std::move(results));
  }
  outcome.outputs = slots.take_outputs();
  (cut.cause.kind == Cause::kEager ? eager_execute_time : execute_time)
      .add(stopwatch.nanoseconds());
  buffers += std::ssize(cut.outputs);
  graph_size.add(std::ssize(cut.graph.nodes));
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
  Entry entry{Program(executables_, cut, std::move(plan), made_ + 1), ++uses_};
  ++made_;
  pjrt::trim_heap();
  ++(entry.program.is_from_disk() ? hits : misses);
  if (entries_.size() >= capacity_) evict_oldest();
  return entries_.insert_or_assign(std::move(key), std::move(entry)).first->second.program;
}

}  // namespace torch_pjrt::graph
