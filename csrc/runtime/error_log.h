// The errors that a device's programs have met and that no caller has seen yet. The launcher notes
// them, and the user's threads take those that are theirs. Every method is thread-safe.
#pragma once

#include <atomic>
#include <mutex>

#include "trace/recording.h"

namespace torch_pjrt::runtime {

// A want of memory. From the op that did not fit until the error is raised, a thread's work is
// cancelled.
struct Refusal {
  std::exception_ptr error;
  // In the order they were cut.
  std::vector<trace::Recording> cancelled;
};

class ErrorLog {
 public:
  // Whose errors a caller takes: its own and those of threads that cannot raise them, or all.
  enum class Whose : uint8_t { kOwn, kAnybodys };

  using Faults = std::vector<std::shared_ptr<trace::DataError>>;
  // Returns the fault that a part of `recording` passes on to its outputs, if any: `bad_data` of
  // its own, or one of its inputs' that has not been raised.
  std::shared_ptr<trace::DataError> note_run(const trace::Recording& recording,
                                             const Faults& of_inputs,
                                             const std::exception_ptr& bad_data);
  // Whether one has yet to be raised.
  bool has_data_error();
  // Throws, once, a fault of the calling thread's, or that of the value being read.
  void raise_data_error(Whose whose, const std::shared_ptr<trace::DataError>& of_value = nullptr);

  // Null unless the thread's work is being cancelled.
  std::exception_ptr refusal_error(const trace::UserThread& thread);
  void note_cancelled(trace::Recording recording, const std::exception_ptr& error);
  // A thread whose refusal the calling thread has to raise, or null.
  trace::UserThreadPtr refused_thread(Whose whose);
  std::optional<Refusal> take_refusal(const trace::UserThread& thread);

  // A program failed to compile or run. `ticket` is the launcher's for it.
  void note_failure(const std::exception_ptr& error, uint64_t ticket);
  bool has_failure();
  // A failure that has been raised also accounts for the cuts in flight behind it, up to `ticket`.
  std::exception_ptr take_failure(uint64_t ticket);

 private:
  std::vector<Refusal>::iterator refusal_of(const trace::UserThread& thread);

  std::mutex mutex_;
  std::vector<std::shared_ptr<trace::DataError>> data_errors_;
  std::vector<Refusal> refusals_;
  std::exception_ptr failure_;
  uint64_t accounted_ticket_ = 0;
};

}  // namespace torch_pjrt::runtime
