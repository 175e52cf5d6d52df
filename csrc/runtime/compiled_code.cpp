#include "runtime/compiled_code.h"

#include <algorithm>

#include "base/metrics.h"
#include "base/text.h"
#include "pjrt/host_memory.h"

namespace torch_pjrt::runtime {
namespace {

// The buffers of one run.
class Slots {
 public:
  Slots(std::span<const Argument> arguments, const std::vector<int64_t>& bytes)
      : arguments_(arguments), bytes_(bytes), made_(bytes.size() - arguments.size()) {}

  pjrt::Buffer& operator[](size_t slot) {
    return is_input(slot) ? *arguments_[slot].buffer : made_[slot - arguments_.size()];
  }
  bool is_input(size_t slot) const { return slot < arguments_.size(); }

  void advance(const compile::Stage& stage, std::vector<pjrt::Buffer> results,
               pjrt::Memory& memory) {
    for (size_t slot : stage.donated) (*this)[slot].reset();
    for (size_t i = 0; i < stage.writes.size(); ++i) {
      results[i].count_in(memory, bytes_[stage.writes[i]]);
      (*this)[stage.writes[i]] = std::move(results[i]);
    }
    for (size_t slot : stage.finished) {
      if (!is_input(slot) || arguments_[slot].is_owned) (*this)[slot].reset();
    }
  }

  std::vector<pjrt::Buffer> take_outputs(size_t count) {
    made_.resize(count);
    return std::move(made_);
  }

 private:
  std::span<const Argument> arguments_;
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

CompiledCode::CompiledCode(compile::Executables& executables, const ir::Computation& computation)
    : compiler_(executables.compiler()),
      inputs_(computation.inputs),
      output_count_(computation.outputs.size()),
      is_taken_(inputs_.size()),
      parameters_(computation.parameters.size()) {
  const Stopwatch stopwatch;
  stages_ = divide_into_stages(computation, compiler_.options);
  for (compile::Stage& stage : stages_.stages) {
    for (size_t slot : stage.donated) {
      if (slot < inputs_.size()) is_taken_[slot] = true;
    }
    texts_.push_back(stage.is_standalone() ? compile::ProgramText()
                                           : write_program(stage.computation, compiler_.options));
    if (!stage.is_standalone()) stage.computation = {};
  }
  try {
    executables_ = executables.find_or_compile(texts_);
  } catch (const pjrt::Error& error) {
    throw pjrt::Error(str_cat("XLA failed to compile a program of ", computation.graph.nodes.size(),
                              " ops, ending in ", computation.graph.nodes.back().primitive->name,
                              ": ", error.what()));
  }
  for (compile::ProgramText& text : texts_) std::string().swap(text.stablehlo);
  is_from_disk_ = std::ranges::all_of(executables_, [](const compile::Executables::Shared& each) {
    return !each || each->is_from_disk;
  });
  measure_memory();
  nanoseconds_to_make_ = stopwatch.nanoseconds();
  if (!is_from_disk_) metric("XlaCompileTime").add(nanoseconds_to_make_);
  pjrt::trim_heap();
}

void CompiledCode::measure_memory() {
  const pjrt::Client& client = compiler_.client;
  std::vector<int64_t> bytes = stages_.slot_bytes;
  int64_t growth = 0;
  int64_t between = 0;  // The part of the growth that is no output.
  const auto is_between = [&](size_t slot) { return slot >= inputs_.size() + output_count_; };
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
    scratch_bytes_ = std::max(scratch_bytes_, between + scratch);
    for (size_t slot : stage.finished) {
      if (is_between(slot)) release(slot);
    }
  }
}

void CompiledCode::upload_parameters(std::span<const ir::Scalar> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    const ir::Scalar& scalar = values[i];
    if (!parameters_[i].buffer || parameters_[i].bits != scalar.bits)
      parameters_[i] = {scalar.bits, compiler_.client.upload(&scalar.bits, {scalar.dtype, {}})};
  }
}

pjrt::Buffer CompiledCode::run_standalone(const compile::Stage& stage,
                                          const pjrt::Buffer* operand) const {
  const ir::Graph& graph = stage.computation.graph;
  ir::StandaloneCall call{compiler_.client, compiler_.options.overrides, operand};
  for (const ir::Scalar& scalar : std::span(graph.scalars).subspan(graph.operands.size())) {
    call.scalars.push_back(scalar.parameter ? parameters_[stage.parameters[*scalar.parameter]].bits
                                            : scalar.bits);
  }
  return graph.nodes[0].primitive->run_standalone(call);
}

Outcome CompiledCode::run(std::span<const Argument> arguments) {
  const pjrt::Client& client = compiler_.client;
  Slots slots(arguments, stages_.slot_bytes);
  Outcome outcome;
  std::vector<PJRT_Buffer*> handles;
  for (size_t i = 0; i < executables_.size(); ++i) {
    const compile::Stage& stage = stages_.stages[i];
    std::vector<pjrt::Buffer> results;
    if (executables_[i]) {
      handles.clear();
      for (size_t slot : stage.reads) {
        handles.push_back(slots.is_input(slot)
                              ? client.argument_for(slots[slot], inputs_[slot].type, takes(slot))
                              : slots[slot].get());
      }
      for (size_t number : stage.parameters) handles.push_back(parameters_[number].buffer.get());
      const std::vector<std::exception_ptr>& errors = texts_[i].errors;
      results = client.execute(executables_[i]->executable, handles,
                               stage.writes.size() + (errors.empty() ? 0 : 1));
      if (!errors.empty() && !outcome.bad_data)
        outcome.bad_data = error_in(client, results.back(), errors);
    } else {
      results.push_back(
          run_standalone(stage, stage.reads.empty() ? nullptr : &slots[stage.reads[0]]));
    }
    slots.advance(stage, std::move(results), client.memory());
  }
  outcome.outputs = slots.take_outputs(output_count_);
  return outcome;
}

}  // namespace torch_pjrt::runtime
