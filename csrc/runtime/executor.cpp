#include "runtime/executor.h"

#include <algorithm>

#include "base/metrics.h"
#include "base/text.h"
#include "base/timeline.h"
#include "runtime/cost.h"

namespace torch_pjrt::runtime {
namespace {

// It outlives `run` if its end is handed to the launcher's thread.
struct Job {
  trace::Recording recording;
  trace::Cut cut = recording.whole;
};

void note_admitted(const trace::Recording& recording, size_t end) {
  for (const trace::Recording::Transaction& transaction : recording.transactions) {
    if (transaction.end <= end) recording.thread->admitted_transaction = transaction.id;
  }
}

// A value that was restored after the cut was made is held again.
void keep_restored_inputs(trace::Cut& cut) {
  for (trace::Cut::Input& input : cut.inputs)
    input.donatable = input.donatable && input.value->holders == 0;
}

// `code` is null for an interpreted run.
void count_execution(const trace::Cut& cut, const CompiledCode* code, int64_t nanoseconds) {
  static Metric& time = metric("ExecuteTime");
  static Metric& eager_time = metric("EagerOpExecuteTime");
  static Metric& interpret_time = metric("InterpretTime");
  static Metric& graph_size = metric("TensorsGraphSize");
  static Counter& buffers = counter("CreateDataHandles");
  static Counter& donated = counter("DonatedInputs");
  static Counter& overwritten = counter("DonatedUnreadInputs");
  static Counter& donated_bytes = counter("DonatedBytes");
  (cut.cause.kind == trace::Cause::kEager ? eager_time : time).add(nanoseconds);
  if (code == nullptr) interpret_time.add(nanoseconds);
  if (code != nullptr && code->is_partitioned()) {
    ++counter("ExecuteReplicated");
    metric("ExecuteReplicatedTime").add(nanoseconds);
  }
  graph_size.add(std::ssize(cut.graph.nodes));
  buffers += std::ssize(cut.outputs);
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    const trace::Cut::Input& input = cut.inputs[i];
    if (!input.donated_to || (code != nullptr && !code->takes(i))) continue;
    ++(input.read ? donated : overwritten);
    donated_bytes += input.value->type->bytes();
  }
}

}  // namespace

Executor::Executor(int device, const Started& started, const Setup& setup, ErrorLog& errors)
    : compiler_{*started.devices[device], started.compile_options, setup.disk_cache,
                pjrt::DeviceGroup(started.devices)},
      programs_(executables_, setup.cached_programs),
      hooks_(setup.interpreter_hooks),
      deterministic_overrides_(started.deterministic_overrides),
      donates_(setup.donates),
      observer_(setup.make_observer(device)),
      errors_(errors) {}

void Executor::run(trace::Recording recording, ExecutorChoice choice, Launcher& launcher) {
  choice_ = choice;
  ticket_ = launcher.current_ticket();
  if (const std::exception_ptr error = errors_.refusal_error(*recording.thread)) {
    recording.cancel_from(0, error);
    return errors_.note_cancelled(std::move(recording), error);
  }
  keep_restored_inputs(recording.whole);
  const auto job = std::make_shared<Job>(Job{std::move(recording)});
  const auto hand_over = [&](std::function<void()> work) {
    launcher.hand_over([this, job, rest = std::move(work)] { attempt(job->cut, rest); });
  };
  attempt(job->cut, [&] {
    Program* program = nullptr;
    try {
      program = admit(job->cut);
    } catch (const pjrt::OutOfMemory& refusal) {
      const auto divide = [=, this] { run_refused(std::move(job->recording), refusal); };
      return launcher.may_wait_for_peers() ? divide() : hand_over(divide);
    }
    trace::Recording& admitted = job->recording;
    note_admitted(admitted, admitted.size());
    launcher.admit_current_task();
    // Inputs that no node reads are freed before the program takes its memory.
    admitted = {.thread = admitted.thread, .launched_by = admitted.launched_by};
    Execution execution = start(admitted, job->cut, program);
    if (!execution(launcher.may_wait_for_peers()))
      hand_over([rest = std::move(execution)] { rest(true); });
  });
}

template <typename Work>
void Executor::attempt(trace::Cut& cut, const Work& work) {
  try {
    work();
  } catch (const std::exception&) {
    errors_.note_failure(std::current_exception(), ticket_);
    cut.fail(std::current_exception());
  }
}

void Executor::run_refused(trace::Recording recording, const pjrt::OutOfMemory& refusal) {
  ++counter("ProgramsSplitForMemory");
  recording.free_before(0);
  const size_t position = run_in_halves(recording, 0, recording.size());
  note_admitted(recording, position);
  if (position == recording.size()) return;
  const ir::Node& node = recording.whole.graph.nodes[position];
  const auto error = std::make_exception_ptr(refusal.with_note(
      str_cat("The work stopped before ", node.primitive->name, at_site(node.site))));
  recording.cancel_from(position, error);
  errors_.note_cancelled(std::move(recording), error);
}

void Executor::compile(trace::Cut& cut) {
  // Preparing would fail what depends on such an input, and that is for the real cut to do.
  const auto has_failed = [](const trace::Cut::Input& input) {
    return input.value->error != nullptr;
  };
  if (std::ranges::any_of(cut.inputs, has_failed)) return;
  prepare(cut);
  if (!cut.graph.nodes.empty()) program_for(cut, ExecutorChoice::kCompile);
}

void Executor::prepare(trace::Cut& cut) {
  for (trace::Cut::Input& input : cut.inputs) input.donatable = input.donatable && donates_;
  observer_->on_cut(cut);
  cut.prepare();
}

Program& Executor::program_for(const trace::Cut& cut, ExecutorChoice choice) {
  Program* program = nullptr;
  try {
    program = &programs_.program_for(cut, choice);
  } catch (const std::exception&) {
    observer_->on_program(cut, nullptr, compiler_);
    throw;
  }
  observer_->on_program(cut, program, compiler_);
  return *program;
}

Program* Executor::admit(trace::Cut& cut) {
  if (const std::exception_ptr error = cut.error_of_lost_input()) std::rethrow_exception(error);
  prepare(cut);
  if (cut.graph.nodes.empty()) return nullptr;
  try {
    Program& program = program_for(cut, choice_);
    CompiledCode* code = code_of(program);
    if (code != nullptr) code->upload_parameters(program.plan().arguments(cut.graph.scalars));
    compiler_.client.memory().require(code != nullptr ? code->bytes_needed()
                                                      : program.bytes_to_interpret());
    return &program;
  } catch (const std::bad_alloc&) {
    throw pjrt::OutOfMemory("the host had too little to compile a program");
  }
}

CompiledCode* Executor::code_of(Program& program) const {
  const bool may_be_whole = choice_ == ExecutorChoice::kAuto || choice_ == ExecutorChoice::kCompile;
  return may_be_whole || !program.can_be_interpreted() ? program.code() : nullptr;
}

Interpretation Executor::plan_interpretation(Program& program, const Replication* replication) {
  const ir::Graph& graph = program.flat().graph;
  Interpretation how{.verifies = choice_ == ExecutorChoice::kVerify,
                     .is_after_bad_data = errors_.has_data_error()};
  if (choice_ == ExecutorChoice::kAuto) {
    how.compiled = steady_stages_.note_run(graph);
    if (replication == nullptr) return how;
    std::vector<bool> is_compiled = replication->must_compile;
    for (const auto& [begin, end] : how.compiled)
      std::fill(is_compiled.begin() + begin, is_compiled.begin() + end, true);
    how.compiled = ranges_of(is_compiled);
  } else if (choice_ != ExecutorChoice::kInterpret) {
    std::vector<bool> is_compiled;
    uint64_t random = graph.nodes.back().primitive->fingerprint;
    for (const ir::Node& node : graph.nodes) {
      if (is_compiled.size() % 2 == 0) random = scramble(random + node.primitive->fingerprint);
      is_compiled.push_back(!node.primitive->has_effect() && (how.verifies || random % 2 == 0));
    }
    how.compiled = ranges_of(is_compiled, compiler_.options.longest_stage);
  }
  return how;
}

Executor::Execution Executor::start(const trace::Recording& recording, trace::Cut& cut,
                                    Program* program) {
  if (program == nullptr) return [](bool /*may_wait*/) { return true; };
  const Stopwatch stopwatch;
  std::vector<Argument> arguments;
  arguments.reserve(cut.inputs.size());
  for (const trace::Cut::Input& input : cut.inputs)
    arguments.push_back({&input.value->buffer, input.donatable});
  const Replication* replication = compiler_.client.is_cpu() ? program->replication(cut) : nullptr;
  Run run;
  if (CompiledCode* code = code_of(*program)) {
    run = [code, &cut, arguments = std::move(arguments)](bool may_wait) {
      const ScopedCost cost(Cost::kCompiled, cut.cause.site);
      return may_wait ? std::optional(code->run(arguments)) : std::nullopt;
    };
  } else {
    run = interpret(program->flat(), arguments, program->plan().arguments(cut.graph.scalars),
                    plan_interpretation(*program, replication), compiler_, stages_, hooks_);
  }
  return [=, this, &recording, &cut, run = std::move(run)](bool may_wait) mutable {
    const std::string number = std::to_string(program->number());
    const ScopedSpan span(Row::kDevice, "run program ", number);
    std::optional<Outcome> outcome = run(may_wait);
    if (!outcome) return false;
    run = nullptr;  // What it holds is freed before anyone sees the results.
    settle(recording, cut, *program, replication, std::move(*outcome), stopwatch.nanoseconds());
    return true;
  };
}

void Executor::settle(const trace::Recording& recording, trace::Cut& cut, Program& program,
                      const Replication* replication, Outcome outcome, int64_t nanoseconds) {
  const CompiledCode* code = code_of(program);
  program.count_run();
  // The next few runs may have been submitted already.
  was_hot_ = code != nullptr || (choice_ == ExecutorChoice::kAuto && program.is_hot(3));
  count_execution(cut, code, nanoseconds);
  if (outcome.launches) finish_launches();
  ErrorLog::Faults of_inputs;
  for (const trace::Cut::Input& input : cut.inputs) {
    if (input.value->data_error) of_inputs.push_back(input.value->data_error);
  }
  std::shared_ptr<trace::DataError> data_error;
  if (outcome.launches) {
    in_flight_ = {std::move(*outcome.launches),
                  {.thread = recording.thread, .launched_by = recording.launched_by},
                  std::move(of_inputs),
                  {},
                  ticket_};
    has_launches_ = true;
    for (const trace::Cut::Output& output : cut.outputs) {
      output.value->is_in_flight = true;
      in_flight_->outputs.push_back(output.value);
    }
  } else {
    data_error = errors_.note_run(recording, of_inputs, outcome.bad_data);
  }
  for (size_t i = 0; i < cut.outputs.size(); ++i) {
    trace::Value& value = *cut.outputs[i].value;
    value.data_error = data_error;
    value.is_replicated = replication != nullptr && replication->outputs[i];
    value.settle(std::move(outcome.outputs[i]));
  }
}

void Executor::finish_launches() {
  if (!in_flight_) return;
  std::shared_ptr<trace::DataError> data_error;
  try {
    data_error = errors_.note_run(in_flight_->recording, in_flight_->of_inputs,
                                  in_flight_->launches.finish(compiler_.client));
  } catch (const std::exception&) {  // The plugin fails whatever reads the outputs, too.
    errors_.note_failure(std::current_exception(), in_flight_->ticket);
  }
  for (const std::weak_ptr<trace::Value>& output : in_flight_->outputs) {
    if (const trace::ValuePtr value = output.lock()) {
      value->data_error = data_error;
      value->is_in_flight = false;
    }
  }
  in_flight_.reset();
  has_launches_ = false;
}

void Executor::set_deterministic(bool is_deterministic) {
  if (deterministic_overrides_.empty() ||
      std::exchange(is_deterministic_, is_deterministic) == is_deterministic)
    return;
  finish_launches();
  programs_.clear();
  for (const auto& [name, value] : deterministic_overrides_) {
    compiler_.options.overrides.erase(name);
    if (is_deterministic) compiler_.options.overrides[name] = value;
  }
}

size_t Executor::run_in_halves(const trace::Recording& recording, size_t begin, size_t end) {
  const size_t middle = recording.middle(begin, end).value_or(begin);
  for (const auto& [first, last] : {std::pair(begin, middle), {middle, end}}) {
    if (first == last) continue;
    trace::Cut cut = recording.part(first, last);
    Program* program = nullptr;
    try {
      program = admit(cut);
    } catch (const pjrt::OutOfMemory&) {
      const bool can_divide = recording.middle(first, last).has_value();
      const size_t position = can_divide ? run_in_halves(recording, first, last) : first;
      if (position != last) return position;
      continue;
    }
    start(recording, cut, program)(true);
    recording.free_before(last);
  }
  return end;
}

}  // namespace torch_pjrt::runtime
