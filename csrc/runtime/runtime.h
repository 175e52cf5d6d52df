// A device as the layers above see it: a tape, a launcher and a plugin's client. All of a process's
// start together, on first use, and are never destroyed. Every method is thread-safe.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <span>

#include "runtime/executor.h"
#include "runtime/placement.h"
#include "trace/tape.h"

namespace torch_pjrt::runtime {

// What the runtime asks of the program that embeds it. But for one, none is called under a lock.
struct Callbacks {
  std::function<Setup()> choose_setup;
  // How many devices there will be, as far as that is known without loading the plugin.
  std::function<int()> expect_devices;
  std::function<void(const pjrt::Client&)> register_kernels;
  // Whether the user has asked for deterministic algorithms. It may be called under any lock.
  std::function<bool()> wants_determinism;
  // Throws if the user has interrupted the program.
  std::function<void()> check_interrupt;
  // Throws if the user has made warnings errors.
  std::function<void(const std::string&)> warn;
  // Work has been cancelled for want of memory, with these transactions: undoes its host's side.
  std::function<void(const std::vector<int64_t>&)> roll_back;
};

// While it lives, this thread's reads are made so that `op` can run on the CPU.
class FallbackScope {
 public:
  explicit FallbackScope(const std::string& op);
  FallbackScope(const FallbackScope&) = delete;
  FallbackScope& operator=(const FallbackScope&) = delete;
  ~FallbackScope();

 private:
  const std::string* outer_;
};

class Runtime {
 public:
  static void set_callbacks(Callbacks callbacks);
  // That of the thread's current device. Starts the devices if need be, and throws if it cannot,
  // or in a child forked since they started.
  static Runtime& get();
  // Null until they have started, and in a forked child.
  static Runtime* if_running();
  // The running devices that this rank owns.
  static std::vector<Runtime*> of_this_rank();
  // Starts the devices if they are not running.
  static int device_count();
  // A guess at the same, which never starts them.
  static int expected_device_count() noexcept;
  ~Runtime() = delete;

  int device() const { return device_; }
  const pjrt::Client& client() const { return client_; }
  const compile::CompileOptions& compile_options() const { return compile_options_; }
  bool lacks(DType dtype) const;
  // Whether new programs run without being compiled.
  bool interprets() const { return choice_ != ExecutorChoice::kCompile; }
  // For the cuts made from now on. A device that is not a CPU compiles them all the same.
  void set_executor(ExecutorChoice choice);
  // The tape of this thread's capture, if it has one.
  trace::Tape& tape();

  // `data` is in the view's stored order.
  void upload(const trace::Place& place, const ir::Geometry& view, const void* data);
  // Computes the storage if need be, and copies its bytes from `offset` on.
  void download(trace::Storage& storage, int64_t offset, std::span<std::byte> out);
  // Computes `from`, a storage of `source`, and fills `to`, which is as large, with its bytes.
  void copy_from(Runtime& source, trace::Storage& from, trace::Storage& to);
  // The storage's value, computed. Absent if it was never written.
  trace::Held computed(trace::Storage& storage);
  // Under SPMD, uploads stay on the host until they are marked or used.
  static void set_spmd(bool is_on);
  static bool is_spmd();
  const compile::Compiler& compiler() const { return executor_.compiler(); }
  // A value that is there already is divided at once, and any other by its program.
  void mark(trace::Storage& storage, const ir::PrimitivePtr& mark);
  // The mark, or else what the last program made of it. Absent if it is pending, or an upload.
  std::optional<ShardedShape> sharding_of(trace::Storage& storage);
  // The address of the buffer that holds the storage, once it is computed.
  uintptr_t address_of(trace::Storage& storage);

  // Launches what this thread has recorded, and what others have left behind. Blocks while too many
  // cuts are in flight, and, where memory is short, until it is known whether this one fits.
  void cut(const trace::Cause& cause);
  // Launches only this thread's recording, because the tape has asked for that.
  void cut();
  void cut_if_effects_pending();
  // Launches all that is recorded, without blocking. The future gives the time at which it ended.
  using Completion = std::shared_future<std::chrono::steady_clock::time_point>;
  Completion mark_completion(const trace::Cause& cause);
  // Waits for all that was launched.
  void wait();
  // Compiles the program that a cut would launch now.
  void compile_pending();
  // Fails what is recorded, without running it.
  void discard_pending();
  // While a step is analyzed, its ops are recorded as they would be on an accelerator.
  void set_analyzing(bool is_analyzing) { is_analyzing_ = is_analyzing; }
  bool records_for_accelerator() const;
  // Undoes what this thread has recorded, and returns the program that it would have been.
  ir::Computation withdraw_pending();
  size_t cached_program_count();
  void set_disk_cache(std::optional<compile::DiskCache> cache);
  // Whether work that the user has interrupted a wait for is still not done after a short while.
  bool is_stuck_since_interrupt();
  // Whether the work that is running is such.
  bool is_running_interrupted_work() const { return launcher_->has_abandoned_tasks(); }
  // For an interrupt that came between waits.
  void note_interrupt() { launcher_->abandon_tasks(); }
  // Whether this thread's recording may be refused, if it updates all that is on the device too.
  bool is_short_of_memory();
  // Throws, once, the first error that no caller has seen.
  void raise_unreported(ErrorLog::Whose whose = ErrorLog::Whose::kOwn);
  void issue_warnings();
  // Runs `task` on the launcher, after every effect recorded so far, and waits for it. The task
  // must own what it uses, as it outlives an interrupted wait.
  void run_in_order(std::function<void()> task);

 private:
  friend class FallbackScope;
  Runtime(int device, const Started& started, const Setup& setup);

  static const std::vector<Runtime*>& all();
  void run_on_launcher(std::function<void()> task);
  void submit(trace::Recording recording);
  // Throws if the user has forbidden this thread's program to end.
  void check_may_cut(const trace::Cause& cause);
  void cut(trace::Tape::Scope scope, const trace::Cause& cause);
  // Makes a new buffer of `bytes`. Work that is waiting is launched first if it keeps much memory
  // from being freed, and also if the buffer is refused.
  pjrt::Buffer allocate(int64_t bytes, const std::function<pjrt::Buffer()>& make);
  trace::ValuePtr scattered(const void* data, const ir::Primitive& mark);
  // If work has been cancelled for want of memory, undoes its writes, and throws.
  void raise_refusal(ErrorLog::Whose whose = ErrorLog::Whose::kOwn);
  void watch_effects();

  int device_;
  const pjrt::Client& client_;
  compile::CompileOptions compile_options_;
  std::vector<DType> missing_dtypes_;
  std::atomic<ExecutorChoice> choice_ = ExecutorChoice::kCompile;
  std::atomic<bool> is_analyzing_ = false;
  trace::Tape tape_;
  ErrorLog errors_;
  Placement placement_;

  // Only the launcher uses these.
  Executor executor_;
  std::atomic<int64_t> idle_ticks_ = 0;
  uint64_t watched_progress_ = 0;
  std::chrono::steady_clock::time_point watched_since_;
  Launcher* launcher_;
};

}  // namespace torch_pjrt::runtime
