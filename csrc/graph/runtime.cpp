#include "graph/runtime.h"

#include <algorithm>
#include <future>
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
    runtime.launcher_->submit(
        [&runtime, op, site = SiteTracking::here()] { runtime.observer_->on_fallback(op, site); });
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
      compiler_{client_, started.compile_options, setup.disk_cache},
      programs_(compiler_, setup.cached_programs),
      donates_(setup.donates),
      missing_dtypes_(setup.missing_dtypes),
      observer_(setup.make_observer(device)) {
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
  value->settle(client_.upload(data, view.stored));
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
  value->settle(client_.copy_here(original->buffer, type));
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
  if (contents.pending) submit_tape(cause_of_reading(*value->type));
  if (value) launcher_->wait_until([&] { return value->settled.load(); });
  if (value && value->error) {
    take_failure();
    forget_if_pending(value->error);
    std::rethrow_exception(value->error);
  }
  raise_bad_data();
  issue_warnings();
  return std::move(contents.value);
}

void Runtime::cut(Cause cause) {
  Capture::refuse("sync");
  submit_tape(std::move(cause));
  launcher_->wait_for_all_but(kCutsInFlight);
}

void Runtime::cut() {
  if (must_stay_whole()) return;
  cut(is_eager ? Cause::here(Cause::kEager, "eager mode is on")
               : Cause::here(Cause::kLength, "too many ops were waiting"));
}

void Runtime::cut_if_effects_pending() {
  if (tape_.progress_with_effect() != 0) {
    submit_tape(Cause::here(Cause::kPeers, "this rank had to wait for others"));
  }
}

Runtime::Completion Runtime::mark_completion(Cause cause) {
  Capture::refuse("sync");
  submit_tape(std::move(cause));
  const auto ended = std::make_shared<std::promise<std::chrono::steady_clock::time_point>>();
  launcher_->submit([ended] { ended->set_value(std::chrono::steady_clock::now()); });
  return ended->get_future();
}

void Runtime::wait() { launcher_->wait_for_all_but(0); }

void Runtime::compile_pending() {
  Capture::refuse("compile a program");
  const auto cut = std::make_shared<Cut>(tape_.preview());
  cut->cause = Cause::here(Cause::kAsked, "it was compiled ahead of its run");
  run_on_launcher([this, cut] {
    // Preparing would fail what depends on such an input, and that is for the real cut to do.
    const auto has_failed = [](const Cut::Input& input) { return input.value->error != nullptr; };
    if (std::ranges::any_of(cut->inputs, has_failed)) return;
    prepare(*cut);
    if (!cut->graph.nodes.empty()) program_for(*cut);
  });
}

void Runtime::discard_pending() {
  if (tape_.progress_with_effect() != 0) {
    throw std::runtime_error("pending work cannot be discarded while a collective is part of it");
  }
  tape_.cut([](Cut cut) {
    cut.fail(std::make_exception_ptr(
        std::runtime_error("the ops that would have computed this tensor were discarded")));
  });
}

size_t Runtime::cached_program_count() {
  const auto count = std::make_shared<size_t>();
  run_on_launcher([this, count] { *count = programs_.size(); });
  return *count;
}

void Runtime::set_disk_cache(std::optional<DiskCache> cache) {
  run_on_launcher([this, cache = std::move(cache)] { compiler_.disk_cache = cache; });
}

bool Runtime::is_stuck_since_interrupt() {
  return !launcher_->finishes_abandoned_tasks(std::chrono::seconds(2));
}

void Runtime::raise_unreported() {
  std::unique_lock lock(errors_mutex_);
  const bool failed = failure_ != nullptr;
  lock.unlock();
  if (const std::exception_ptr error = failed ? take_failure() : nullptr)
    std::rethrow_exception(error);
  raise_bad_data();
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

void Runtime::submit_tape(Cause cause) {
  if (must_stay_whole() && !tape_.is_empty()) {
    throw std::runtime_error("full_graph=True allows only one program, but it would end because " +
                             cause.text);
  }
  submit_tape_regardless(std::move(cause));
}

void Runtime::submit_tape_regardless(Cause cause) {
  tape_.cut([&](Cut taken) {
    taken.cause = std::move(cause);
    add_to_regions(taken.graph);
    launcher_->submit([this, cut = std::make_shared<Cut>(std::move(taken))] { run(*cut); });
  });
}

void Runtime::run(Cut& cut) {
  idle_ticks_ = 0;
  try {
    Program* program = program_that_fits(cut);
    Program::Outcome outcome =
        program != nullptr ? program->run(compiler_, cut) : Program::Outcome{};
    note_bad_data(outcome.bad_data);
    for (size_t i = 0; i < cut.outputs.size(); ++i) {
      cut.outputs[i].value->settle(std::move(outcome.outputs[i]));
    }
  } catch (const std::exception&) {
    note_failure(std::current_exception());
    cut.fail(std::current_exception());
  }
  cut.settle_undone();
}

void Runtime::prepare(Cut& cut) {
  for (Cut::Input& input : cut.inputs) input.donatable = input.donatable && donates_;
  observer_->on_cut(cut);
  cut.prepare();
}

Program& Runtime::program_for(const Cut& cut) {
  Program* program = nullptr;
  try {
    program = &programs_.program_for(cut);
  } catch (const std::exception&) {
    observer_->on_program(cut, nullptr, compiler_);
    throw;
  }
  observer_->on_program(cut, program, compiler_);
  return *program;
}

// Null if nothing is left to run.
Program* Runtime::program_that_fits(Cut& cut) {
  prepare(cut);
  while (!cut.graph.nodes.empty()) {
    try {
      Program& program = program_for(cut);
      client_.memory().require(program.bytes_needed());
      return &program;
    } catch (const pjrt::OutOfMemory&) {
      note_bad_data(std::current_exception());
      cut.drop_largest(std::current_exception());
    }
  }
  return nullptr;
}

void Runtime::note_bad_data(const std::exception_ptr& error) {
  std::scoped_lock lock(errors_mutex_);
  if (!bad_data_) bad_data_ = error;
}

void Runtime::note_failure(const std::exception_ptr& error) {
  std::scoped_lock lock(errors_mutex_);
  if (!failure_ && launcher_->current_ticket() > accounted_ticket_) failure_ = error;
}

std::exception_ptr Runtime::take_failure() {
  std::scoped_lock lock(errors_mutex_);
  accounted_ticket_ = launcher_->submitted();
  return std::exchange(failure_, nullptr);
}

void Runtime::forget_if_pending(const std::exception_ptr& raised) {
  std::scoped_lock lock(errors_mutex_);
  if (bad_data_ == raised) bad_data_ = nullptr;
}

void Runtime::raise_bad_data() {
  std::scoped_lock lock(errors_mutex_);
  if (bad_data_) std::rethrow_exception(std::exchange(bad_data_, nullptr));
}

void Runtime::watch_effects() {
  const auto now = std::chrono::steady_clock::now();
  const uint64_t progress = tape_.progress_with_effect();
  if (std::exchange(watched_progress_, progress) != progress) {
    watched_since_ = now;
  } else if (progress != 0 && now - watched_since_ >= kEffectPatience) {
    ++counter("WatchdogCut");
    submit_tape_regardless({Cause::kPeers, "a collective had kept other ranks waiting"});
  }
}

}  // namespace torch_pjrt::graph
