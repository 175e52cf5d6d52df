#include "runtime/error_log.h"

#include <algorithm>
#include <utility>

namespace torch_pjrt::runtime {
namespace {

// A helper that never launches anything would never learn of an error, so its master is told.
std::vector<trace::UserThreadPtr> answerable_for(const trace::Recording& recording) {
  if (recording.thread->has_launched) return {recording.thread};
  return {recording.thread, recording.launched_by};
}

bool must_be_told(const std::vector<trace::UserThreadPtr>& threads, ErrorLog::Whose whose) {
  return whose == ErrorLog::Whose::kAnybodys ||
         std::ranges::count(threads, trace::UserThread::current()) != 0 ||
         std::ranges::all_of(threads, [](const auto& thread) { return thread->has_ended.load(); });
}

}  // namespace

std::shared_ptr<trace::DataError> ErrorLog::note_run(const trace::Recording& recording,
                                                     const Faults& of_inputs,
                                                     const std::exception_ptr& bad_data) {
  std::scoped_lock lock(mutex_);
  if (!bad_data && data_errors_.empty()) return nullptr;
  std::shared_ptr<trace::DataError> data_error;
  for (const std::shared_ptr<trace::DataError>& inherited : of_inputs) {
    if (std::ranges::count(data_errors_, inherited) != 0) data_error = inherited;
  }
  if (bad_data && !data_error) {
    // Of one thread's faults, only the first is raised.
    const auto earlier = std::ranges::find(data_errors_, recording.thread,
                                           [](const auto& each) { return each->threads[0]; });
    data_error = earlier != data_errors_.end()
                     ? *earlier
                     : data_errors_.emplace_back(new trace::DataError{bad_data});
  }
  if (!data_error) return nullptr;
  for (const trace::UserThreadPtr& thread : answerable_for(recording)) {
    if (std::ranges::count(data_error->threads, thread) == 0) data_error->threads.push_back(thread);
  }
  return data_error;
}

bool ErrorLog::has_data_error() {
  std::scoped_lock lock(mutex_);
  return !data_errors_.empty();
}

void ErrorLog::raise_data_error(Whose whose, const std::shared_ptr<trace::DataError>& of_value) {
  std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(data_errors_, [&](const auto& data_error) {
    return data_error == of_value || must_be_told(data_error->threads, whose);
  });
  if (found == data_errors_.end()) return;
  const std::exception_ptr error = (*found)->error;
  data_errors_.erase(found);
  std::rethrow_exception(error);
}

std::vector<Refusal>::iterator ErrorLog::refusal_of(const trace::UserThread& thread) {
  return std::ranges::find(refusals_, &thread,
                           [](const Refusal& each) { return each.cancelled[0].thread.get(); });
}

std::exception_ptr ErrorLog::refusal_error(const trace::UserThread& thread) {
  std::scoped_lock lock(mutex_);
  const auto found = refusal_of(thread);
  return found != refusals_.end() ? found->error : nullptr;
}

void ErrorLog::note_cancelled(trace::Recording recording, const std::exception_ptr& error) {
  std::scoped_lock lock(mutex_);
  const auto found = refusal_of(*recording.thread);
  Refusal& refusal = found != refusals_.end() ? *found : refusals_.emplace_back(Refusal{error});
  refusal.cancelled.push_back(std::move(recording));
}

trace::UserThreadPtr ErrorLog::refused_thread(Whose whose) {
  std::scoped_lock lock(mutex_);
  for (const Refusal& refusal : refusals_) {
    const trace::Recording& first = refusal.cancelled[0];
    if (must_be_told(answerable_for(first), whose)) return first.thread;
  }
  return nullptr;
}

std::optional<Refusal> ErrorLog::take_refusal(const trace::UserThread& thread) {
  std::scoped_lock lock(mutex_);
  const auto found = refusal_of(thread);
  if (found == refusals_.end()) return std::nullopt;
  Refusal refusal = std::move(*found);
  refusals_.erase(found);
  return refusal;
}

void ErrorLog::note_failure(const std::exception_ptr& error, uint64_t ticket) {
  std::scoped_lock lock(mutex_);
  if (!failure_ && ticket > accounted_ticket_) failure_ = error;
}

bool ErrorLog::has_failure() {
  std::scoped_lock lock(mutex_);
  return failure_ != nullptr;
}

std::exception_ptr ErrorLog::take_failure(uint64_t ticket) {
  std::scoped_lock lock(mutex_);
  accounted_ticket_ = ticket;
  return std::exchange(failure_, nullptr);
}

}  // namespace torch_pjrt::runtime
