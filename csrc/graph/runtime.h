// The device as the layers above see it: a tape, a launcher and a plugin. There is one to a
// process. It starts on first use, and is never destroyed. Every method is thread-safe.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <span>

#include "graph/launcher.h"
#include "graph/observer.h"
#include "graph/tape.h"

namespace torch_pjrt::graph {

struct Plugin {
  std::string library_path;
  pjrt::Options client_options;
  CompileOptions compile_options;
  // Set while the plugin starts, unless the user has set them, and not left for children to find.
  std::map<std::string, std::string> environment;
  int64_t memory_limit = 0;
  size_t cached_programs = 0;
  std::optional<DiskCache> disk_cache;
  bool donates = true;
  std::shared_ptr<Observer> observer;
};

// What the runtime asks of the program that embeds it. None is called under the tape's lock.
struct Host {
  std::function<Plugin()> choose_plugin;
  std::function<void(const pjrt::Client&)> register_kernels;
  // Throws if the user has interrupted the program.
  std::function<void()> check_interrupt;
  // Throws if the user has made warnings errors.
  std::function<void(const std::string&)> warn;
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
  static void set_host(Host host);
  // Starts the runtime if need be. Throws if it cannot, or in a child forked since it started.
  static Runtime& get();
  // Null until the runtime has started, and in a forked child.
  static Runtime* if_running();
  ~Runtime() = delete;

  const pjrt::Client& client() const { return client_; }
  const CompileOptions& compile_options() const { return compiler_.options; }
  // The tape of this thread's capture, if it has one.
  Tape& tape();

  // `data` is in the view's stored order.
  void upload(const Place& place, const Geometry& view, const void* data);
  // Computes the storage if need be, and copies its bytes from `offset` on.
  void download(Storage& storage, int64_t offset, std::span<std::byte> out);
  // The address of the buffer that holds the storage, once it is computed.
  uintptr_t address_of(Storage& storage);

  // Launches all that is recorded. Blocks only while too many cuts are in flight.
  void cut(Cause cause);
  // The same, because the tape has asked for it.
  void cut();
  void cut_if_effects_pending();
  // Waits for all that was launched.
  void wait();
  // Compiles the program that a cut would launch now.
  void compile_pending();
  // Fails what is recorded, without running it.
  void discard_pending();
  size_t cached_program_count();
  void set_disk_cache(std::optional<DiskCache> cache);
  // Whether work that the user has interrupted a wait for is still not done after a short while.
  bool is_stuck_since_interrupt();
  // Throws, once, the first failure that no caller has seen.
  void raise_unreported();
  void issue_warnings();
  // Runs `task` on the launcher, after every effect recorded so far, and waits for it. The task
  // must own what it uses, as it outlives an interrupted wait.
  void run_in_order(std::function<void()> task);

 private:
  friend class FallbackScope;
  explicit Runtime(const Plugin& plugin);

  Held computed(Storage& storage);
  void run_on_launcher(std::function<void()> task);
  // Throws if the user has forbidden it.
  void submit_tape(Cause cause);
  void submit_tape_regardless(Cause cause);
  void prepare(Cut& cut);
  Program& program_for(const Cut& cut);
  void run(Cut& cut);
  Program* program_that_fits(Cut& cut);
  void note_bad_data(const std::exception_ptr& error);
  void forget_if_pending(const std::exception_ptr& raised);
  void note_failure(const std::exception_ptr& error);
  std::exception_ptr take_failure();
  void raise_bad_data();
  void watch_effects();

  pjrt::Client client_;
  Tape tape_;
  Compiler compiler_;
  ProgramCache programs_;
  bool donates_;
  std::shared_ptr<Observer> observer_;

  std::mutex errors_mutex_;
  // A failed check or a want of memory may spoil no value that is read, so any read raises it.
  std::exception_ptr bad_data_;
  // A failed program is raised by reading what it should have computed, and by waiting.
  std::exception_ptr failure_;
  // A failure that has been raised also accounts for the cuts that were in flight behind it.
  uint64_t accounted_ticket_ = 0;

  // Only the launcher uses these.
  int64_t idle_ticks_ = 0;
  uint64_t watched_progress_ = 0;
  std::chrono::steady_clock::time_point watched_since_;
  Launcher* launcher_;
};

}  // namespace torch_pjrt::graph
