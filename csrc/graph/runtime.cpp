#include "graph/runtime.h"

#include <algorithm>
#include <future>
#include <ranges>
#include <utility>

#include "base/devices.h"
#include "base/process.h"
#include "base/text.h"
#include "base/timeline.h"
#include "graph/capture.h"
#include "graph/metrics.h"
#include "graph/modes.h"
#include "graph/storage_templates.h"
#include "graph/warnings.h"
#include "pjrt/ffi.h"
#include "pjrt/host_memory.h"

namespace torch_pjrt::graph {
namespace {

// One running and one queued keep the device busy while the next is being recorded.
constexpr uint64_t kCutsInFlight = 2;
// How long a recorded collective may keep its peers waiting while nothing else is recorded.
constexpr std::chrono::seconds kEffectPatience(1);
// Uploaded batches that the program has dropped may fill this much before they cause a cut. The
// host's memory is also the user's, while an accelerator's is there to be used.
constexpr int64_t kDeadBytesOnHost = int64_t{16} << 20;
constexpr int64_t kDeadShareOfLimit = 16;
// About five seconds without a program.
constexpr int64_t kIdleTicksBeforeTrim = 50;

std::atomic<const std::vector<Runtime*>*> running = nullptr;
thread_local const std::string* falling_back = nullptr;

void do_nothing(const pjrt::HostCall& /*call*/) {}

Cause cause_of_reading(const Type& type) {
  if (falling_back != nullptr) {
    return Cause::here(Cause::kFallback, *falling_back + " runs on the CPU");
  }
  return Cause::here(Cause::kRead, "the host read a tensor of " + name_of(type));
}

}  // namespace

FallbackScope::FallbackScope(const std::string& op) : outer_(falling_back) {
  if (SiteTracking::is_on()) {
    Runtime& runtime = Runtime::get();
    runtime.launcher_->submit([&runtime, op, site = SiteTracking::here()] {
      runtime.executor_.observer().on_fallback(op, site);
    });
  }
  falling_back = &op;
}

FallbackScope::~FallbackScope() { falling_back = outer_; }

void Runtime::set_host(Host host) { immortal<Host>() = std::move(host); }

Runtime* Runtime::if_running() {
  const std::vector<Runtime*>* runtimes = is_forked_child() ? nullptr : running.load();
  if (runtimes == nullptr) return nullptr;
  if (current_device < std::ssize(*runtimes)) return (*runtimes)[current_device];
  throw std::runtime_error(cat("the PJRT plugin has ", runtimes->size(),
                               " devices for this process, so there is no xla:", current_device));
}

Runtime& Runtime::get() {
  if (Runtime* runtime = if_running()) return *runtime;
  all();
  return *if_running();
}

std::span<Runtime* const> Runtime::of_this_rank() {
  if (if_running() == nullptr) return {};
  const std::span<Runtime* const> runtimes = all();
  return ranks_are_threads ? runtimes.subspan(current_device, 1) : runtimes;
}

int Runtime::device_count() { return static_cast<int>(all().size()); }

int Runtime::expected_device_count() noexcept {
  if (const std::vector<Runtime*>* runtimes = running) return static_cast<int>(runtimes->size());
  try {
    return immortal<Host>().expect_devices();
  } catch (...) {  // A bad setting is raised when the device is first used.
    return 1;
  }
}

const std::vector<Runtime*>& Runtime::all() {
  if (is_forked_child()) {
    throw std::runtime_error(
        "the xla device cannot be used in a process forked after it started: use the 'spawn' "
        "start method, or fork before the first xla tensor is made");
  }
  if (running != nullptr) return *running;
  const Setup setup = immortal<Host>().choose_setup();
  static std::mutex starting;
  std::scoped_lock lock(starting);
  if (running != nullptr) return *running;
  const Started started = start_plugin(setup);
  if (started.compile_options.host_kernels) {
    immortal<Host>().register_kernels(*started.devices[0]);
    pjrt::register_host_function<do_nothing>(*started.devices[0], kFenceFunction);
  }
  auto runtimes = std::make_unique<std::vector<Runtime*>>();
  for (int device = 0; device < std::ssize(started.devices); ++device) {
    runtimes->push_back(new Runtime(device, started, setup));
  }
  running = runtimes.release();
  return *running;
}

Runtime::Runtime(int device, const Started& started, const Setup& setup)
    : device_(device),
      client_(*started.devices[device]),
      compile_options_(started.compile_options),
      missing_dtypes_(setup.missing_dtypes),
      tape_([this](Recording recording) { submit(std::move(recording)); }),
      executor_(device, started, setup, errors_) {
  const auto on_idle = [this] {
    watch_effects();
    if (++idle_ticks_ == kIdleTicksBeforeTrim) pjrt::trim_pool();
  };
  launcher_ = new Launcher(device, setup.has_spare_core, on_idle, immortal<Host>().check_interrupt);
}

bool Runtime::lacks(DType dtype) const { return std::ranges::count(missing_dtypes_, dtype) != 0; }

Tape& Runtime::tape() {
  Capture* capture = Capture::current();
  if (capture == nullptr) return tape_;
  if (capture->device() != device_) Capture::refuse("use several devices");
  return capture->tape();
}

void Runtime::upload(const Place& place, const Geometry& view, const void* data) {
  static Metric& time = metric("TransferToDeviceTime");
  static Metric& bytes = metric("OutboundData");
  static Counter& buffers = counter("CreateDataHandles");
  const ScopedSpan span(Row::kThisThread, "upload");
  const Stopwatch stopwatch;
  const auto value = std::make_shared<Value>(std::make_shared<const Type>(view.stored));
  value->settle(allocate(view.stored.bytes(), [&] { return client_.upload(data, view.stored); }));
  tape().write(place, view, value);
  time.add(stopwatch.nanoseconds());
  bytes.add(view.stored.bytes());
  ++buffers;
}

void Runtime::download(Storage& storage, int64_t offset, std::span<std::byte> out) {
  static Metric& time = metric("TransferFromDeviceTime");
  static Metric& bytes = metric("InboundData");
  const Held value = computed(storage);
  const ScopedSpan span(Row::kThisThread, "download");
  const Stopwatch stopwatch;
  if (value) {
    client_.download(value->buffer, *value->type, offset, out);
  } else {
    std::ranges::fill(out, std::byte{0});
  }
  time.add(stopwatch.nanoseconds());
  bytes.add(std::ssize(out));
}

void Runtime::copy_from(Runtime& source, Storage& from, Storage& to) {
  static Counter& copies = counter("DeviceToDeviceCopies");
  const Held original = source.computed(from);
  if (!original) return;
  const ScopedSpan span(Row::kThisThread, "copy between devices");
  const Type type = *original->type;
  const auto value = std::make_shared<Value>(std::make_shared<const Type>(type));
  value->settle(allocate(type.bytes(), [&] { return client_.copy_here(original->buffer, type); }));
  tape().write({&to, 0}, Geometry::contiguous(type), value);
  ++copies;
}

uintptr_t Runtime::address_of(Storage& storage) {
  const Held value = computed(storage);
  return value ? client_.address(value->buffer) : 0;
}

Held Runtime::computed(Storage& storage) {
  Capture::refuse("read a tensor");
  Tape::Contents contents = tape_.contents_of(storage);
  const Held& value = contents.value;
  if (contents.pending) {
    const Cause cause = cause_of_reading(*contents.type);
    check_may_cut(cause);
    tape_.cut_recording_of(*value.get(), cause);
    launcher_->wait_for_admission();
  }
  if (value) launcher_->wait_until([&] { return value->settled.load(); });
  // A value is lost a moment before the refusal is noted.
  if (value && value->is_lost) wait();
  raise_refusal();
  if (value && value->error) {
    errors_.take_failure(launcher_->submitted());
    std::rethrow_exception(value->error);
  }
  errors_.raise_fault(ErrorLog::Whose::kOwn, value ? value->fault : nullptr);
  issue_warnings();
  return std::move(contents.value);
}

void Runtime::cut(const Cause& cause) { cut(Tape::Scope::kSync, cause); }

void Runtime::cut() {
  if (must_stay_whole()) return;
  cut(Tape::Scope::kOwn, is_eager() ? Cause::here(Cause::kEager, "eager mode is on")
                                    : Cause::here(Cause::kLength, "too many ops were waiting"));
}

void Runtime::cut(Tape::Scope scope, const Cause& cause) {
  Capture::refuse("sync");
  check_may_cut(cause);
  if (client_.memory().may_refuse(tape_.cut(scope, cause))) launcher_->wait_for_admission();
  launcher_->wait_for_all_but(kCutsInFlight);
  raise_refusal();
}

pjrt::Buffer Runtime::allocate(int64_t bytes, const std::function<pjrt::Buffer()>& make) {
  if (Capture::current() != nullptr || must_stay_whole()) return make();
  raise_refusal();
  int64_t most_dead = client_.memory().limit() / kDeadShareOfLimit;
  if (client_.is_host()) most_dead = std::min(most_dead, kDeadBytesOnHost);
  const int64_t dead = tape_.dead_bytes_before_upload(bytes, most_dead / 4);
  if (dead > most_dead) {
    cut(Tape::Scope::kOwn, Cause::here(Cause::kMemory, "it kept too many dropped tensors alive"));
    launcher_->wait_for_all_but(dead > 2 * most_dead ? 0 : 1);
  }
  try {
    return make();
  } catch (const pjrt::OutOfMemory&) {
    tape_.cut(Tape::Scope::kAll, Cause::here(Cause::kMemory, "an allocation was refused"));
    wait();
  }
  raise_refusal();
  return make();
}

void Runtime::cut_if_effects_pending() {
  if (tape_.progress_with_effect() == 0) return;
  const Cause cause = Cause::here(Cause::kPeers, "this rank had to wait for others");
  check_may_cut(cause);
  tape_.cut(Tape::Scope::kEffects, cause);
}

Runtime::Completion Runtime::mark_completion(const Cause& cause) {
  Capture::refuse("sync");
  check_may_cut(cause);
  tape_.cut(Tape::Scope::kSync, cause);
  const auto ended = std::make_shared<std::promise<std::chrono::steady_clock::time_point>>();
  launcher_->submit([ended] { ended->set_value(std::chrono::steady_clock::now()); });
  return ended->get_future();
}

void Runtime::wait() { launcher_->wait_for_all_but(0); }

void Runtime::compile_pending() {
  Capture::refuse("compile a program");
  const auto cut = std::make_shared<Cut>(tape_.preview());
  cut->cause = Cause::here(Cause::kAsked, "it was compiled ahead of its run");
  run_on_launcher([this, cut] { executor_.compile(*cut); });
}

void Runtime::discard_pending() {
  if (tape_.progress_with_effect() != 0) {
    throw std::runtime_error("pending work cannot be discarded while a collective is part of it");
  }
  tape_.take().whole.fail(std::make_exception_ptr(
      std::runtime_error("the ops that would have computed this tensor were discarded")));
}

size_t Runtime::cached_program_count() {
  const auto count = std::make_shared<size_t>();
  run_on_launcher([this, count] { *count = executor_.cached_program_count(); });
  return *count;
}

void Runtime::set_disk_cache(std::optional<DiskCache> cache) {
  run_on_launcher([this, cache = std::move(cache)] { executor_.set_disk_cache(cache); });
}

bool Runtime::is_stuck_since_interrupt() {
  return !launcher_->finishes_abandoned_tasks(std::chrono::milliseconds(500));
}

bool Runtime::is_short_of_memory() {
  // An optimizer makes about this many arrays for each that is on the device.
  constexpr int64_t kArraysPerUpdate = 8;
  const pjrt::Memory& memory = client_.memory();
  return memory.may_refuse(tape_.result_bytes() + kArraysPerUpdate * memory.used());
}

void Runtime::raise_unreported(ErrorLog::Whose whose) {
  raise_refusal(whose);
  if (errors_.has_failure()) {
    if (const std::exception_ptr error = errors_.take_failure(launcher_->submitted()))
      std::rethrow_exception(error);
  }
  errors_.raise_fault(whose);
}

void Runtime::raise_refusal(ErrorLog::Whose whose) {
  const UserThreadPtr thread = errors_.refused_thread(whose);
  if (!thread) return;
  tape_.cut_recording_of(*thread, {Cause::kMemory, "memory had run out"});
  wait();
  std::optional<Refusal> refusal = errors_.take_refusal(*thread);
  if (!refusal) return;
  std::vector<int64_t> transactions;
  for (const Recording& recording : std::views::reverse(refusal->cancelled)) {
    tape_.undo(recording);
    for (const Recording::Transaction& each : recording.transactions)
      transactions.push_back(each.id);
  }
  refusal->cancelled.clear();
  thread->transaction = 0;
  immortal<Host>().roll_back(transactions);
  std::rethrow_exception(refusal->error);
}

void Runtime::issue_warnings() {
  for (const std::string& message : take_warnings()) immortal<Host>().warn(message);
}

void Runtime::run_in_order(std::function<void()> task) {
  Capture::refuse("wait for other ranks");
  cut_if_effects_pending();
  run_on_launcher(std::move(task));
}

void Runtime::run_on_launcher(std::function<void()> task) {
  const auto job = std::make_shared<std::packaged_task<void()>>(std::move(task));
  std::future<void> outcome = job->get_future();
  launcher_->wait_for(launcher_->submit([job] { (*job)(); }));
  outcome.get();
}

void Runtime::check_may_cut(const Cause& cause) {
  if (must_stay_whole() && !tape_.is_empty()) {
    throw std::runtime_error("full_graph=True allows only one program, but it would end because " +
                             cause.text);
  }
}

void Runtime::submit(Recording recording) {
  add_to_regions(*recording.thread, recording.whole.graph);
  launcher_->submit([this, taken = std::make_shared<Recording>(std::move(recording))] {
    idle_ticks_ = 0;
    executor_.run(std::move(*taken), *launcher_);
  });
}

void Runtime::watch_effects() {
  const auto now = std::chrono::steady_clock::now();
  const uint64_t progress = tape_.progress_with_effect();
  if (std::exchange(watched_progress_, progress) != progress) {
    watched_since_ = now;
  } else if (progress != 0 && now - watched_since_ >= kEffectPatience) {
    ++counter("WatchdogCut");
    tape_.cut(Tape::Scope::kEffects, {Cause::kPeers, "a collective had kept other ranks waiting"});
  }
}

}  // namespace torch_pjrt::graph
