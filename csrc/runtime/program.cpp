#include "runtime/program.h"

#include <algorithm>
#include <utility>

#include "base/metrics.h"
#include "base/text.h"
#include "base/timeline.h"

namespace torch_pjrt::runtime {
namespace {

// The buffers of one run.
class Slots {
 public:
  Slots(const trace::Cut& cut, const std::vector<int64_t>& bytes)
      : cut_(cut), bytes_(bytes), made_(bytes.size() - cut.inputs.size()) {}

  pjrt::Buffer& operator[](size_t slot) {
    return is_input(slot) ? cut_.inputs[slot].value->buffer : made_[slot - cut_.inputs.size()];
  }

  void advance(const compile::Stage& stage, std::vector<pjrt::Buffer> results) {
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

  const trace::Cut& cut_;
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

Program::Program(compile::Executables& executables, const trace::Cut& cut, compile::ScalarPlan plan,
                 int64_t number)
    : number_(number),
      plan_(std::move(plan)),
      computation_(std::make_shared<const ir::Computation>(plan_.bind(cut.computation()))),
      scalar_inputs_(computation_->parameters.size()) {
  const Stopwatch stopwatch;
  const compile::CompileOptions& options = executables.compiler().options;
  stages_ = divide_into_stages(*computation_, options);
  for (compile::Stage& stage : stages_.stages) {
    texts_.push_back(stage.is_standalone() ? compile::ProgramText()
                                           : write_program(stage.computation, options));
    if (!stage.is_standalone()) stage.computation = {};
  }
  try {
    executables_ = executables.find_or_compile(texts_);
  } catch (const pjrt::Error& error) {
    throw pjrt::Error(str_cat("XLA failed to compile a program of ", cut.graph.nodes.size(),
                              " ops, ending in ", cut.graph.nodes.back().primitive->name, ": ",
                              error.what()));
  }
  for (compile::ProgramText& text : texts_) std::string().swap(text.stablehlo);
  is_from_disk_ = std::ranges::all_of(executables_, [](const compile::Executables::Shared& each) {
    return !each || each->is_from_disk;
  });
  measure_memory(executables.compiler().client);
  const int64_t nanoseconds = stopwatch.nanoseconds();
  seconds_to_make_ = static_cast<double>(nanoseconds) / 1e9;
  if (!is_from_disk_) {
    metric(cut.cause.kind == trace::Cause::kEager ? "EagerOpCompileTime" : "CompileTime")
        .add(nanoseconds);
  }
  ++counter("CreateCompileHandles");
  metric("InputOutputAliasCount")
      .add(std::ranges::count_if(cut.inputs, [](const trace::Cut::Input& input) {
        return input.read && input.donated_to;
      }));
}

void Program::measure_memory(const pjrt::Client& client) {
  std::vector<int64_t> bytes = stages_.slot_bytes;
  int64_t growth = 0;
  int64_t most_scratch = 0;
  int64_t between = 0;  // The part of the growth that is no output.
  const auto is_between = [&](size_t slot) {
    return slot >= computation_->inputs.size() + computation_->outputs.size();
  };
  const auto release = [&](size_t slot) {
    growth -= bytes[slot];
    between -= is_between(slot) ? bytes[slot] : 0;
    bytes[slot] = 0;
  };
  for (size_t i = 0; i < executables_.size(); ++i) {
    const compile::Stage& stage = stages_.stages[i];
    std::ranges::for_each(stage.donated, release);
    for (size_t slot : stage.writes) {
      growth += bytes[slot];
      between += is_between(slot) ? bytes[slot] : 0;
    }
    const int64_t scratch = !executables_[i] ? 0
                                             : client.scratch_bytes(executables_[i]->executable) +
                                                   texts_[i].kernel_bytes;
    bytes_needed_ = std::max(bytes_needed_, growth + scratch);
    most_scratch = std::max(most_scratch, between + scratch);
    for (size_t slot : stage.finished) {
      if (is_between(slot)) release(slot);
    }
  }
  metric("ScratchBytes").add(most_scratch);
}

void Program::upload_scalars(const pjrt::Client& client, const trace::Cut& cut) {
  const std::vector<ir::Scalar> arguments = plan_.arguments(cut.graph.scalars);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const ir::Scalar& scalar = arguments[i];
    ScalarInput& input = scalar_inputs_[i];
    if (!input.buffer || input.bits != scalar.bits) {
      input = {scalar.bits, client.upload(&scalar.bits, {scalar.dtype, {}})};
    }
  }
}

pjrt::Buffer Program::run_standalone(const compile::Compiler& compiler, const compile::Stage& stage,
                                     const pjrt::Buffer* operand) const {
  const ir::Graph& graph = stage.computation.graph;
  ir::StandaloneCall call{compiler.client, compiler.options.overrides, operand};
  for (const ir::Scalar& scalar : std::span(graph.scalars).subspan(graph.operands.size())) {
    call.scalars.push_back(
        scalar.parameter ? scalar_inputs_[stage.parameters[*scalar.parameter]].bits : scalar.bits);
  }
  return graph.nodes[0].primitive->run_standalone(call);
}

Program::Outcome Program::run(const compile::Compiler& compiler, const trace::Cut& cut) {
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
    const compile::Stage& stage = stages_.stages[i];
    if (!executables_[i]) {
      const pjrt::Buffer* operand = stage.reads.empty() ? nullptr : &slots[stage.reads[0]];
      std::vector<pjrt::Buffer> result;
      result.push_back(run_standalone(compiler, stage, operand));
      slots.advance(stage, std::move(result));
      continue;
    }
    const std::vector<std::exception_ptr>& errors = texts_[i].errors;
    arguments.clear();
    for (size_t slot : stage.reads) arguments.push_back(slots[slot].get());
    for (size_t input : stage.parameters) arguments.push_back(scalar_inputs_[input].buffer.get());
    std::vector<pjrt::Buffer> results = client.execute(
        executables_[i]->executable, arguments, stage.writes.size() + (errors.empty() ? 0 : 1));
    if (!errors.empty() && !outcome.bad_data)
      outcome.bad_data = error_in(client, results.back(), errors);
    slots.advance(stage, std::move(results));
  }
  outcome.outputs = slots.take_outputs();
  (cut.cause.kind == trace::Cause::kEager ? eager_execute_time : execute_time)
      .add(stopwatch.nanoseconds());
  buffers += std::ssize(cut.outputs);
  graph_size.add(std::ssize(cut.graph.nodes));
  return outcome;
}

}  // namespace torch_pjrt::runtime
