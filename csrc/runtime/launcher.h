// Runs a device's work, one task at a time, in order. It has a thread for that, which never takes
// the GIL, but a thread that would only wait for a task may run it instead. That spares two
// wakings, and lets ATen use that thread's OpenMP team: a second team would slow both.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace torch_pjrt::runtime {

class Launcher {
 public:
  using Task = std::function<void()>;

  // `on_idle` runs on the launcher a few times a second while its thread has no task. `on_waiting`
  // runs as often on each thread that waits for it, and may throw to end the wait.
  Launcher(int device, bool has_spare_core, Task on_idle, Task on_waiting);
  // The thread is never joined: it may be inside the plugin when the process exits.
  ~Launcher() = delete;

  enum class Start : uint8_t {
    kAtOnce,  // On the launcher's thread.
    kByHelp,  // On a thread that calls help(), or as below.
    // For a task that peers wait for: on a thread that calls help(), if it is next, or else at
    // once. No thread but the launcher's may wait for them, since a task cannot be interrupted.
    kPromptly,
    kByWait,  // On a thread that waits. The launcher's takes over if none does for a while.
  };
  // The task must not throw. Returns a ticket for wait_for.
  uint64_t submit(Task task, Start start = Start::kAtOnce);
  // Runs the tasks of kByHelp and kPromptly that are next. The caller must hold no lock.
  void help();
  void wait_for(uint64_t ticket);
  // Waits until all but `count` of the tasks submitted so far are complete.
  void wait_for_all_but(uint64_t count);
  // Waits until the tasks submitted so far are complete, or the last has said that it is admitted.
  void wait_for_admission();
  void admit_current_task();
  // `done` is tested again after each task.
  void wait_until(const std::function<bool()>& done);
  // Whether the tasks that a wait has been interrupted on are complete, or become so in time.
  bool finishes_abandoned_tasks(std::chrono::milliseconds patience);
  void abandon_tasks() { abandoned_ = submitted(); }
  bool has_abandoned_tasks() const { return completed_ < abandoned_; }
  uint64_t submitted() const { return submitted_; }
  // Inside a task, its own ticket.
  uint64_t current_ticket() const { return completed_ + 1; }
  // These two are also for a task. One that may not wait leaves its rest to the launcher's thread.
  bool may_wait_for_peers() const { return may_wait_for_peers_; }
  void hand_over(Task rest) { rest_ = std::move(rest); }

 private:
  struct Queued {
    Task task;
    Start start;
  };

  [[noreturn]] void serve();
  bool may_run_here() const { return !is_running_ && !tasks_.empty() && urgent_ == 0; }
  // Unlocks while the task runs.
  void run_next(std::unique_lock<std::mutex>& lock);

  int device_;
  bool has_spare_core_;
  Task on_idle_;
  Task on_waiting_;
  std::mutex mutex_;
  std::condition_variable has_task_;
  std::condition_variable has_progress_;
  std::deque<Queued> tasks_;
  bool is_running_ = false;
  bool may_wait_for_peers_ = true;
  Task rest_;
  // How many of the queued tasks are for the launcher's thread.
  size_t urgent_ = 0;
  std::atomic<uint64_t> submitted_ = 0;
  std::atomic<uint64_t> completed_ = 0;
  std::atomic<uint64_t> admitted_ = 0;
  std::atomic<uint64_t> abandoned_ = 0;
};

}  // namespace torch_pjrt::runtime
