#include "graph/error_log.h"

#include <algorithm>
#include <utility>

namespace torch_pjrt::graph {
namespace {

// A helper that never launches anything would never learn of an error, so its master is told.
std::vector<UserThreadPtr> answerable_for(const Recording& recording) {
  if (recording.thread->has_launched) return {recording.thread};
  return {recording.thread, recording.launched_by};
}

bool must_be_told(const std::vector<UserThreadPtr>& threads, ErrorLog::Whose whose) {
  return whose == ErrorLog::Whose::kAnybodys ||
         std::ranges::count(threads, UserThread::current()) != 0 ||
         std::ranges::all_of(threads, [](const auto& thread) { return thread->has_ended.load(); });
}

}  // namespace

std::shared_ptr<Fault> ErrorLog::note_run(const Recording& recording, const Cut& part,
                                          const std::exception_ptr& bad_data) {
  std::scoped_lock lock(mutex_);
  if (!bad_data && faults_.empty()) return nullptr;
  std::shared_ptr<Fault> fault;
  for (const Cut::Input& input : part.inputs) {
    if (std::ranges::count(faults_, input.value->fault) != 0) fault = input.value->fault;
  }
  if (bad_data && !fault) {
    // Of one thread's faults, only the first is raised.
    const auto earlier = std::ranges::find(faults_, recording.thread,
                                           [](const auto& each) { return each->threads[0]; });
    fault = earlier != faults_.end() ? *earlier : faults_.emplace_back(new Fault{bad_data});
  }
  if (!fault) return nullptr;
  for (const UserThreadPtr& thread : answerable_for(recording)) {
    if (std::ranges::count(fault->threads, thread) == 0) fault->threads.push_back(thread);
  }
  return fault;
}

void ErrorLog::raise_fault(Whose whose, const std::shared_ptr<Fault>& of_value) {
  std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(faults_, [&](const auto& fault) {
    return fault == of_value || must_be_told(fault->threads, whose);
  });
  if (found == faults_.end()) return;
  const std::exception_ptr error = (*found)->error;
  faults_.erase(found);
  std::rethrow_exception(error);
}

std::vector<Refusal>::iterator ErrorLog::refusal_of(const UserThread& thread) {
  return std::ranges::find(refusals_, &thread,
                           [](const Refusal& each) { return each.cancelled[0].thread.get(); });
}

std::exception_ptr ErrorLog::refusal_error(const UserThread& thread) {
  std::scoped_lock lock(mutex_);
  const auto found = refusal_of(thread);
  return found != refusals_.end() ? found->error : nullptr;
}

void ErrorLog::note_cancelled(Recording recording, const std::exception_ptr& error) {
  std::scoped_lock lock(mutex_);
  const auto found = refusal_of(*recording.thread);
  Refusal& refusal = found != refusals_.end() ? *found : refusals_.emplace_back(Refusal{error});
  refusal.cancelled.push_back(std::move(recording));
}

UserThreadPtr ErrorLog::refused_thread(Whose whose) {
  std::scoped_lock lock(mutex_);
  for (const Refusal& refusal : refusals_) {
    const Recording& first = refusal.cancelled[0];
    if (must_be_told(answerable_for(first), whose)) return first.thread;
  }
  return nullptr;
}

std::optional<Refusal> ErrorLog::take_refusal(const UserThread& thread) {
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

}  // namespace torch_pjrt::graph
