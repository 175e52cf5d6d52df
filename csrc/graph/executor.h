// Runs a device's recordings. Only the launcher's thread uses it.
//
// A program is admitted before it starts: if the memory that it needs is not there, it is refused,
// and has changed nothing. Its recording is then run in halves, and those in halves, which either
// gets through or finds the first op that cannot fit. That op and all after it are cancelled.
#pragma once

#include "graph/error_log.h"
#include "graph/launcher.h"
#include "graph/setup.h"

namespace torch_pjrt::graph {

class Executor {
 public:
  Executor(int device, const Started& started, const Setup& setup, ErrorLog& errors);

  // Settles every output. `launcher` is told as soon as nothing more can be refused.
  void run(Recording recording, Launcher& launcher);
  // Compiles the program for a preview, without running it.
  void compile(Cut& cut);

  Observer& observer() const { return *observer_; }
  size_t cached_program_count() const { return programs_.size(); }
  void set_disk_cache(std::optional<DiskCache> cache) { compiler_.disk_cache = std::move(cache); }

 private:
  void prepare(Cut& cut);
  Program& program_for(const Cut& cut);
  // Prepares the cut, and returns its program, or null if nothing is left to run. Throws
  // OutOfMemory if it is refused.
  Program* admit(Cut& cut);
  void execute(const Recording& recording, Cut& cut, Program* program);
  // Returns the position of the first node that was refused, or `end`.
  size_t run_in_halves(const Recording& recording, size_t begin, size_t end);

  Compiler compiler_;
  ProgramCache programs_;
  bool donates_;
  std::shared_ptr<Observer> observer_;
  ErrorLog& errors_;
};

}  // namespace torch_pjrt::graph
