#include "runtime/compiled_code.h"

#include <algorithm>
#include <charconv>

#include "base/metrics.h"
#include "base/text.h"
#include "compile/partitioning.h"
#include "pjrt/host_memory.h"
#include "pjrt/optimized_program.h"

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

std::exception_ptr Launches::finish(const pjrt::Client& client) const {
  for (const pjrt::Event& event : events) await(event);
  for (const auto& [error_word, errors] : checks) {
    if (std::exception_ptr error = error_in(client, error_word, errors)) return error;
  }
  return nullptr;
}

CompiledCode::CompiledCode(compile::Executables& executables, const ir::Computation& computation)
    : compiler_(executables.compiler()),
      inputs_(computation.inputs),
      output_count_(computation.outputs.size()),
      is_taken_(inputs_.size()),
      parameters_(computation.parameters.size()),
      is_partitioned_(computation.is_partitioned()),
      packs_parameters_((compiler_.options.target.is_accelerator || is_partitioned_) &&
                        !parameters_.empty()) {
  const Stopwatch stopwatch;
  const compile::CompileOptions options =
      is_partitioned_ ? for_partitions(compiler_.options, compiler_.devices.count())
                      : compiler_.options;
  stages_ = is_partitioned_ ? partition(computation, options, compiler_)
                            : divide_into_stages(computation, options);
  const size_t packed_count = packs_parameters_ ? parameters_.size() : 0;
  for (compile::Stage& stage : stages_.stages) {
    for (size_t slot : stage.donated) {
      if (slot < inputs_.size()) is_taken_[slot] = true;
    }
    if (stage.is_standalone()) {
      texts_.emplace_back();
    } else if (is_partitioned_) {
      texts_.push_back(write_partitioned(stage, options, packed_count));
    } else {
      texts_.push_back(write_program(stage.computation, options, packed_count));
      stage.computation = {};
    }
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
  if (is_partitioned_) note_replicated_arrays();
  nanoseconds_to_make_ = stopwatch.nanoseconds();
  if (!is_from_disk_) metric("XlaCompileTime").add(nanoseconds_to_make_);
  pjrt::trim_heap();
}

void CompiledCode::measure_memory() {
  Dims scratch;
  for (size_t i = 0; i < executables_.size(); ++i) {
    const compile::Executables::Shared& compiled = executables_[i];
    scratch.push_back(compiled ? compiler_.client.scratch_bytes(compiled->executable) +
                                     texts_[i].kernel_bytes
                               : 0);
  }
  memory_ = stages_.memory_need(scratch);
}

void CompiledCode::note_replicated_arrays() {
  constexpr int64_t kFewestBytes = int64_t{256} << 10;
  const auto note = [&](const Type& type, const Sharding& sharding, const ir::Node& node,
                        bool is_input) {
    if (sharding.is_replicated() && type.bytes() >= kFewestBytes)
      replicated_arrays_.push_back({type.dims, is_input ? "" : node.primitive->name, node.site});
  };
  std::vector<bool> is_noted(inputs_.size());
  for (const compile::Stage& stage : stages_.stages) {
    const ir::Graph& graph = stage.computation.graph;
    for (const ir::Node& node : graph.nodes) {
      for (ir::Ref ref : graph.operands_of(node)) {
        const size_t slot = ir::is_input(ref) ? stage.reads[~ref] : inputs_.size();
        if (slot >= inputs_.size() || is_noted[slot]) continue;
        is_noted[slot] = true;
        note(inputs_[slot].type, inputs_[slot].sharding, node, true);
      }
    }
    for (const auto& [ref, type, sharding] : stage.computation.outputs)
      note(type, sharding, graph.nodes[graph.maker_of(ref)], false);
  }
}

std::vector<CompiledCode::WholeArray> CompiledCode::gathered_arrays() const {
  std::vector<WholeArray> arrays;
  for (size_t i = 0; is_partitioned_ && i < executables_.size(); ++i) {
    const std::vector<ir::Node>& nodes = stages_.stages[i].computation.graph.nodes;
    for (const auto& [dims, location] :
         pjrt::all_gathers(compiler_.client.optimized_program(executables_[i]->executable))) {
      size_t position = nodes.size();
      std::from_chars(location.data(), location.data() + location.size(), position);
      // One without a location serves a result of the stage.
      const ir::Node& node = nodes[std::min(position, nodes.size() - 1)];
      arrays.push_back({dims, node.primitive->name, node.site});
    }
  }
  return arrays;
}

std::vector<pjrt::Buffer> CompiledCode::run_partitioned(size_t stage,
                                                        std::span<pjrt::Buffer* const> arrays,
                                                        pjrt::Events* queue) {
  const pjrt::DeviceGroup& devices = compiler_.devices;
  const compile::Stage& plan = stages_.stages[stage];
  pjrt::DeviceGroup::Arguments arguments;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const ir::Computation::Input& input = plan.computation.inputs[i];
    devices.add_argument(arguments, *arrays[i], input.type, input.donated_to.has_value());
  }
  if (!plan.parameters.empty()) {
    devices.add_argument(arguments, packed_, {DType::kI64, {std::ssize(parameters_), 2}}, false);
    devices.add_argument(arguments, parameter_numbers_[stage],
                         {DType::kI64, {std::ssize(plan.parameters), 1}}, false);
  }
  std::vector<Sharding> results;
  for (const ir::Computation::Output& output : plan.computation.outputs)
    results.push_back(output.sharding);
  if (!texts_[stage].errors.empty()) results.emplace_back();
  return devices.execute(executables_[stage]->executable, arguments, results, queue);
}

void CompiledCode::upload_parameters(std::span<const ir::Scalar> values) {
  const pjrt::Client& client = compiler_.client;
  if (!packs_parameters_) {
    for (size_t i = 0; i < values.size(); ++i) {
      const ir::Scalar& scalar = values[i];
      if (!parameters_[i].buffer || parameters_[i].bits != scalar.bits)
        parameters_[i] = {scalar.bits, client.upload(&scalar.bits, {scalar.dtype, {}})};
    }
    return;
  }
  while (parameter_numbers_.size() < stages_.stages.size()) {
    const std::vector<size_t>& own = stages_.stages[parameter_numbers_.size()].parameters;
    parameter_numbers_.push_back(
        own.empty() ? pjrt::Buffer()
                    : client.upload(own.data(), {DType::kI64, {std::ssize(own), 1}}));
  }
  if (packed_ && std::ranges::equal(values, parameters_, {}, &ir::Scalar::bits, &Parameter::bits))
    return;
  packed_ = client.upload(compile::packed(values).data(), {DType::kI64, {std::ssize(values), 2}});
  for (size_t i = 0; i < values.size(); ++i) parameters_[i].bits = values[i].bits;
}

void CompiledCode::add_parameters(size_t stage, std::vector<PJRT_Buffer*>& handles) const {
  const std::vector<size_t>& numbers = stages_.stages[stage].parameters;
  if (packs_parameters_ && !numbers.empty()) {
    handles.insert(handles.end(), {packed_.get(), parameter_numbers_[stage].get()});
    return;
  }
  for (size_t number : numbers) handles.push_back(parameters_[number].buffer.get());
}

pjrt::Buffer CompiledCode::run_standalone(const compile::Stage& stage, const pjrt::Buffer* operand,
                                          pjrt::Events* queue) const {
  const ir::Graph& graph = stage.computation.graph;
  ir::StandaloneCall call{compiler_.client, compiler_.options.overrides, queue, operand};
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
  pjrt::Events* queue = client.is_cpu() ? nullptr : &outcome.launches.emplace().events;
  std::vector<PJRT_Buffer*> handles;
  for (size_t i = 0; i < executables_.size(); ++i) {
    const compile::Stage& stage = stages_.stages[i];
    std::vector<pjrt::Buffer> results;
    const std::vector<std::exception_ptr>& errors = texts_[i].errors;
    if (is_partitioned_) {
      std::vector<pjrt::Buffer*> arrays;
      for (size_t slot : stage.reads) arrays.push_back(&slots[slot]);
      results = run_partitioned(i, arrays, queue);
    } else if (executables_[i]) {
      handles.clear();
      for (size_t slot : stage.reads) {
        handles.push_back(slots.is_input(slot)
                              ? client.argument_for(slots[slot], inputs_[slot].type, takes(slot))
                              : slots[slot].get());
      }
      add_parameters(i, handles);
      results = client.execute(executables_[i]->executable, handles,
                               stage.writes.size() + (errors.empty() ? 0 : 1), {queue});
    } else {
      results.push_back(
          run_standalone(stage, stage.reads.empty() ? nullptr : &slots[stage.reads[0]], queue));
    }
    if (!errors.empty() && outcome.launches) {
      outcome.launches->checks.push_back({std::move(results.back()), errors});
    } else if (!errors.empty() && !outcome.bad_data) {
      outcome.bad_data = error_in(client, results.back(), errors);
    }
    slots.advance(stage, std::move(results), client.memory());
  }
  outcome.outputs = slots.take_outputs(output_count_);
  return outcome;
}

}  // namespace torch_pjrt::runtime
