#include "runtime/executor.h"

#include <algorithm>

#include "base/metrics.h"
#include "base/text.h"

namespace torch_pjrt::runtime {
namespace {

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

}  // namespace

Executor::Executor(int device, const Started& started, const Setup& setup, ErrorLog& errors)
    : compiler_{*started.devices[device], started.compile_options, setup.disk_cache},
      programs_(compiler_, setup.cached_programs),
      donates_(setup.donates),
      observer_(setup.make_observer(device)),
      errors_(errors) {}

void Executor::run(trace::Recording recording, Launcher& launcher) {
  if (const std::exception_ptr error = errors_.refusal_error(*recording.thread)) {
    recording.cancel_from(0, error);
    return errors_.note_cancelled(std::move(recording), error);
  }
  keep_restored_inputs(recording.whole);
  trace::Cut cut = recording.whole;
  try {
    Program* program = nullptr;
    try {
      program = admit(cut);
    } catch (const pjrt::OutOfMemory& refusal) {
      ++counter("ProgramsSplitForMemory");
      recording.free_before(0);
      const size_t position = run_in_halves(recording, 0, recording.size());
      note_admitted(recording, position);
      if (position == recording.size()) return;
      const ir::Node& node = recording.whole.graph.nodes[position];
      const auto error = std::make_exception_ptr(refusal.with_note(
          str_cat("The work stopped before ", node.primitive->name, at_site(node.site))));
      recording.cancel_from(position, error);
      return errors_.note_cancelled(std::move(recording), error);
    }
    note_admitted(recording, recording.size());
    launcher.admit_current_task();
    // Inputs that no node reads are freed before the program takes its memory.
    recording = {.thread = recording.thread, .launched_by = recording.launched_by};
    execute(recording, cut, program);
  } catch (const std::exception&) {
    errors_.note_failure(std::current_exception(), launcher.current_ticket());
    cut.fail(std::current_exception());
  }
}

void Executor::compile(trace::Cut& cut) {
  // Preparing would fail what depends on such an input, and that is for the real cut to do.
  const auto has_failed = [](const trace::Cut::Input& input) {
    return input.value->error != nullptr;
  };
  if (std::ranges::any_of(cut.inputs, has_failed)) return;
  prepare(cut);
  if (!cut.graph.nodes.empty()) program_for(cut);
}

void Executor::prepare(trace::Cut& cut) {
  for (trace::Cut::Input& input : cut.inputs) input.donatable = input.donatable && donates_;
  observer_->on_cut(cut);
  cut.prepare();
}

Program& Executor::program_for(const trace::Cut& cut) {
  Program* program = nullptr;
  try {
    program = &programs_.program_for(cut);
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
    Program& program = program_for(cut);
    program.upload_scalars(compiler_.client, cut);
    compiler_.client.memory().require(program.bytes_needed());
    return &program;
  } catch (const std::bad_alloc&) {
    throw pjrt::OutOfMemory("the host had too little to compile a program");
  }
}

void Executor::execute(const trace::Recording& recording, trace::Cut& cut, Program* program) {
  if (program == nullptr) return;
  Program::Outcome outcome = program->run(compiler_, cut);
  const std::shared_ptr<trace::DataError> data_error =
      errors_.note_run(recording, cut, outcome.bad_data);
  for (size_t i = 0; i < cut.outputs.size(); ++i) {
    cut.outputs[i].value->data_error = data_error;
    cut.outputs[i].value->settle(std::move(outcome.outputs[i]));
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
    execute(recording, cut, program);
    recording.free_before(last);
  }
  return end;
}

}  // namespace torch_pjrt::runtime
