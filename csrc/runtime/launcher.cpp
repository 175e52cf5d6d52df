#include "runtime/launcher.h"

#include <pthread.h>

#include <chrono>
#include <thread>
#include <utility>

#include "base/devices.h"
#include "base/timeline.h"
#include "pjrt/client.h"

namespace torch_pjrt::runtime {
namespace {

constexpr std::chrono::milliseconds kTick(100);

// A small program is done sooner than a sleeping thread wakes, so both sides first yield a while.
template <typename Condition>
void spin_until(const Condition& done) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!done() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

}  // namespace

Launcher::Launcher(int device, bool has_spare_core, Task on_idle, Task on_waiting)
    : device_(device),
      has_spare_core_(has_spare_core),
      on_idle_(std::move(on_idle)),
      on_waiting_(std::move(on_waiting)) {
  std::thread([this, device] {
    current_device = device;
    serve();
  }).detach();
}

uint64_t Launcher::submit(Task task, Start start) {
  std::unique_lock lock(mutex_);
  if (start == Start::kPromptly && (is_running_ || !tasks_.empty())) start = Start::kAtOnce;
  tasks_.push_back({std::move(task), start});
  urgent_ += start == Start::kAtOnce ? 1 : 0;
  const uint64_t ticket = ++submitted_;
  lock.unlock();
  if (start == Start::kAtOnce) has_task_.notify_one();
  return ticket;
}

void Launcher::help() {
  std::unique_lock lock(mutex_);
  // Only so many, or other threads could keep this one at work for ever.
  for (size_t count = tasks_.size();
       count > 0 && may_run_here() && tasks_.front().start != Start::kByWait; --count)
    run_next(lock);
}

void Launcher::run_next(std::unique_lock<std::mutex>& lock) {
  const DeviceScope scope(device_);
  Task task = std::move(tasks_.front().task);
  urgent_ -= tasks_.front().start == Start::kAtOnce ? 1 : 0;
  may_wait_for_peers_ = tasks_.front().start != Start::kPromptly;
  tasks_.pop_front();
  is_running_ = true;
  lock.unlock();
  task();
  task = nullptr;  // Frees the cut's buffers before anyone learns that it is complete.
  lock.lock();
  is_running_ = false;
  if (rest_) {
    tasks_.push_front({std::exchange(rest_, nullptr), Start::kAtOnce});
    ++urgent_;
  } else {
    ++completed_;
  }
  has_progress_.notify_all();
  if (urgent_ != 0) has_task_.notify_one();
}

void Launcher::wait_for(uint64_t ticket) {
  wait_until([&] { return completed_ >= ticket; });
}

void Launcher::wait_for_all_but(uint64_t count) {
  const uint64_t submitted = submitted_;
  if (submitted > count) wait_for(submitted - count);
}

void Launcher::wait_for_admission() {
  wait_until([this, ticket = submitted()] { return completed_ >= ticket || admitted_ >= ticket; });
}

void Launcher::admit_current_task() {
  std::unique_lock lock(mutex_);
  admitted_ = current_ticket();
  lock.unlock();
  has_progress_.notify_all();
}

void Launcher::wait_until(const std::function<bool()>& done) {
  if (done()) return;
  const ScopedSpan span(Row::kThisThread, "wait for the device");
  bool has_spun = false;
  while (!done()) {
    std::unique_lock lock(mutex_);
    if (may_run_here()) {
      run_next(lock);
      continue;
    }
    // On one core, spinning would crowd some rank's launcher off its own.
    if (has_spare_core_ && !std::exchange(has_spun, true)) {
      lock.unlock();
      spin_until(done);
      continue;
    }
    if (has_progress_.wait_for(lock, kTick, [&] { return done() || may_run_here(); })) continue;
    lock.unlock();
    try {
      on_waiting_();
    } catch (...) {
      abandon_tasks();
      throw;
    }
  }
}

bool Launcher::finishes_abandoned_tasks(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return has_progress_.wait_for(lock, patience, [&] { return completed_ >= abandoned_; });
}

void Launcher::serve() {
  pthread_setname_np(pthread_self(), "xla launcher");
  // Tasks up to this ticket have been left lying for a whole tick.
  uint64_t overdue = 0;
  const auto has_work = [&] { return !is_running_ && (urgent_ != 0 || completed_ < overdue); };
  while (true) {
    std::unique_lock lock(mutex_);
    const std::pair<uint64_t, uint64_t> before = {submitted_, completed_};
    if (has_task_.wait_for(lock, kTick, has_work)) {
      run_next(lock);
      lock.unlock();
      pjrt::free_dropped_buffers();
      spin_until([&] { return submitted_ > completed_; });
      continue;
    }
    if (!is_running_ && completed_ == before.second) overdue = before.first;
    lock.unlock();
    pjrt::free_dropped_buffers();
    on_idle_();
  }
}

}  // namespace torch_pjrt::runtime
