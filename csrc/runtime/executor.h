// Runs a device's recordings. Only the launcher's tasks use it.
//
// A program is admitted before it starts: if the memory that it needs is not there, it is refused,
// and has changed nothing. Its recording is then run in halves, and those in halves, which either
// gets through or finds the first op that cannot fit. That op and all after it are cancelled.
#pragma once

#include "runtime/error_log.h"
#include "runtime/launcher.h"
#include "runtime/program_cache.h"
#include "runtime/setup.h"

namespace torch_pjrt::runtime {

class Executor {
 public:
  Executor(int device, const Started& started, const Setup& setup, ErrorLog& errors);

  // Settles every output. `launcher` is told as soon as nothing more can be refused.
  void run(trace::Recording recording, ExecutorChoice choice, Launcher& launcher);
  // An accelerator's program is awaited only once the next has been launched, or by this.
  void finish_launches();
  // Any thread may ask.
  bool has_launches() const { return has_launches_; }
  void set_deterministic(bool is_deterministic);
  // Whether the last program that ran is compiled, or is about to be.
  bool was_hot() const { return was_hot_; }
  // Compiles the program for a preview, without running it.
  void compile(trace::Cut& cut);

  // Any thread may use its client and devices, which never change.
  const compile::Compiler& compiler() const { return compiler_; }
  Observer& observer() const { return *observer_; }
  size_t cached_program_count() const { return programs_.size(); }
  void set_disk_cache(std::optional<compile::DiskCache> cache) {
    compiler_.disk_cache = std::move(cache);
  }

 private:
  // Runs an admitted cut, as a Run does, and says whether its outputs are settled.
  using Execution = std::function<bool(bool may_wait)>;

  struct InFlight {
    Launches launches;
    // Only its threads.
    trace::Recording recording;
    ErrorLog::Faults of_inputs;
    std::vector<std::weak_ptr<trace::Value>> outputs;
    uint64_t ticket;
  };

  // Fails the cut if `work` throws.
  template <typename Work>
  void attempt(trace::Cut& cut, const Work& work);
  void run_refused(trace::Recording recording, const pjrt::OutOfMemory& refusal);
  void prepare(trace::Cut& cut);
  Program& program_for(const trace::Cut& cut, ExecutorChoice choice);
  // Prepares the cut, and returns its program, or null if nothing is left to run. Throws
  // OutOfMemory if it is refused.
  Program* admit(trace::Cut& cut);
  Execution start(const trace::Recording& recording, trace::Cut& cut, Program* program);
  void settle(const trace::Recording& recording, trace::Cut& cut, Program& program,
              const Replication* replication, Outcome outcome, int64_t nanoseconds);
  // Null if the program is to be interpreted.
  CompiledCode* code_of(Program& program) const;
  Interpretation plan_interpretation(Program& program, const Replication* replication);
  // Returns the position of the first node that was refused, or `end`.
  size_t run_in_halves(const trace::Recording& recording, size_t begin, size_t end);

  compile::Compiler compiler_;
  compile::Executables executables_{compiler_};
  ProgramCache programs_;
  StageCache stages_{executables_};
  SteadyStages steady_stages_;
  InterpreterHooks hooks_;
  // For the recording that is being run.
  ExecutorChoice choice_ = ExecutorChoice::kCompile;
  uint64_t ticket_ = 0;
  bool was_hot_ = false;
  std::optional<InFlight> in_flight_;
  std::atomic<bool> has_launches_ = false;
  // Empty if the plugin needs none.
  pjrt::Options deterministic_overrides_;
  bool is_deterministic_ = false;
  bool donates_;
  std::shared_ptr<Observer> observer_;
  ErrorLog& errors_;
};

}  // namespace torch_pjrt::runtime
