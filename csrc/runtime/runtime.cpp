#include "runtime/runtime.h"

#include <algorithm>
#include <future>
#include <ranges>
#include <utility>

#include "base/metrics.h"
#include "base/process.h"
#include "base/ranks.h"
#include "base/text.h"
#include "base/timeline.h"
#include "base/warnings.h"
#include "ir/control_flow.h"
#include "ir/storage_primitives.h"
#include "pjrt/ffi.h"
#include "pjrt/host_memory.h"
#include "trace/capture.h"
#include "trace/modes.h"

namespace torch_pjrt::runtime {
namespace {

// One running and one queued keep the device busy while the next is being recorded.
constexpr uint64_t kCutsInFlight = 2;
// How long a recorded collective may keep its peers waiting while nothing else is recorded.
constexpr std::chrono::seconds kEffectPatience(1);
// Uploaded batches that the program has dropped may fill this much before they cause a cut. The
// host's memory is also the user's, while an accelerator's is there to be used.
constexpr int64_t kDeadBytesOnHost = int64_t{16} << 20;
constexpr int64_t kDeadShareOfLimit = 16;
// For a larger upload, the time that the plugin takes to make a buffer does not matter.
constexpr int64_t kLargestUploadedBlock = 32 << 10;
// About five seconds without a program.
constexpr int64_t kIdleTicksBeforeTrim = 50;

const NoDestructor<Callbacks> kCallbacks;
std::atomic<const std::vector<Runtime*>*> running = nullptr;
std::atomic<bool> spmd_is_on = false;
thread_local const std::string* falling_back = nullptr;

void do_nothing(const pjrt::FfiCall& /*call*/) {}

void tell_if_interrupted(const pjrt::FfiCall& call) {
  const std::vector<Runtime*>& runtimes = *running.load();
  const bool answer = std::ranges::any_of(runtimes, &Runtime::is_running_interrupted_work);
  if (runtimes[0]->client().is_cpu()) {
    *static_cast<bool*>(call.result(0).data) = answer;
  } else {
    call.set_on_gpu(call.result(0), answer);
  }
}

trace::Cause cause_of_reading(const Type& type) {
  if (falling_back != nullptr) {
    return trace::Cause::here(trace::Cause::kFallback, *falling_back + " runs on the CPU");
  }
  return trace::Cause::here(trace::Cause::kRead, "the host read a tensor of " + name_of(type));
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

void Runtime::set_callbacks(Callbacks callbacks) { *kCallbacks = std::move(callbacks); }

Runtime* Runtime::if_running() {
  const std::vector<Runtime*>* runtimes = is_forked_child() ? nullptr : running.load();
  if (runtimes == nullptr) return nullptr;
  if (current_device < std::ssize(*runtimes)) return (*runtimes)[current_device];
  throw std::runtime_error(
      str_cat("the PJRT plugin has ", runtimes->size(),
              " devices for this process, so there is no xla:", current_device));
}

Runtime& Runtime::get() {
  if (Runtime* runtime = if_running()) return *runtime;
  all();
  return *if_running();
}

std::vector<Runtime*> Runtime::of_this_rank() {
  if (if_running() == nullptr) return {};
  std::vector<Runtime*> own = all();
  std::erase_if(own, [](const Runtime* runtime) { return !is_own_device(runtime->device_); });
  return own;
}

int Runtime::device_count() { return static_cast<int>(all().size()); }

int Runtime::expected_device_count() noexcept {
  if (const std::vector<Runtime*>* runtimes = running) return static_cast<int>(runtimes->size());
  try {
    return kCallbacks->expect_devices();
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
  const Setup setup = kCallbacks->choose_setup();
  static std::mutex starting;
  std::scoped_lock lock(starting);
  if (running != nullptr) return *running;
  const Started started = start_plugin(setup);
  if (started.compile_options.target.cpu_kernels) {
    kCallbacks->register_kernels(*started.devices[0]);
    pjrt::register_ffi_function<do_nothing>(*started.devices[0], ir::kFenceFunction);
  }
  if (started.compile_options.target.polls_for_interrupts)
    pjrt::register_ffi_function<tell_if_interrupted>(*started.devices[0], ir::kInterruptFunction);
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
      tape_([this](trace::Recording recording) { submit(std::move(recording)); }),
      executor_(device, started, setup, errors_) {
  set_executor(setup.executor);
  const auto on_idle = [this, rest = setup.interpreter_hooks.rest] {
    rest();
    watch_effects();
    if (++idle_ticks_ == kIdleTicksBeforeTrim) pjrt::trim_pool();
  };
  launcher_ = new Launcher(device, setup.has_spare_core, on_idle, kCallbacks->check_interrupt);
}

bool Runtime::lacks(DType dtype) const { return std::ranges::count(missing_dtypes_, dtype) != 0; }

void Runtime::set_executor(ExecutorChoice choice) {
  if (client_.is_cpu()) choice_ = choice;
}

trace::Tape& Runtime::tape() {
  trace::Capture* capture = trace::Capture::current();
  if (capture == nullptr) return tape_;
  if (capture->device() != device_) trace::Capture::refuse("use several devices");
  return capture->tape();
}

void Runtime::upload(const trace::Place& place, const ir::Geometry& view, const void* data) {
  static Metric& time = metric("TransferToDeviceTime");
  static Metric& bytes = metric("OutboundData");
  static Counter& buffers = counter("CreateDataHandles");
  const ScopedSpan span(Row::kThisThread, "upload");
  const Stopwatch stopwatch;
  const bool stages = spmd_is_on && device_ == 0;
  const ir::PrimitivePtr mark = stages ? tape().mark_of(*place.storage) : nullptr;
  trace::ValuePtr value;
  if (mark && view.dense && view.stored.bytes() == place.storage->bytes() &&
      view.dtype == mark->results[0].dtype) {
    value = scattered(data, *mark);
  } else {
    value = std::make_shared<trace::Value>(std::make_shared<const Type>(view.stored));
    value->settle(allocate(view.stored.bytes(), [&] {
      if (stages) return pjrt::Buffer::staged(data, view.stored.bytes());
      const bool is_block = interprets() && view.stored.bytes() <= kLargestUploadedBlock;
      return is_block ? client_.upload_as_block(data, view.stored)
                      : client_.upload(data, view.stored);
    }));
  }
  tape().write(place, view, value);
  time.add(stopwatch.nanoseconds());
  bytes.add(view.stored.bytes());
  ++buffers;
}

void Runtime::download(trace::Storage& storage, int64_t offset, std::span<std::byte> out) {
  static Metric& time = metric("TransferFromDeviceTime");
  static Metric& bytes = metric("InboundData");
  const trace::Held value = computed(storage);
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

void Runtime::copy_from(Runtime& source, trace::Storage& from, trace::Storage& to) {
  static Counter& copies = counter("DeviceToDeviceCopies");
  const trace::Held original = source.computed(from);
  if (!original) return;
  const ScopedSpan span(Row::kThisThread, "copy between devices");
  const Type type = *original->type;
  const auto value = std::make_shared<trace::Value>(std::make_shared<const Type>(type));
  value->settle(allocate(type.bytes(), [&] { return client_.copy_here(original->buffer, type); }));
  tape().write({&to, 0}, ir::Geometry::contiguous(type), value);
  ++copies;
}

void Runtime::set_spmd(bool is_on) { spmd_is_on = is_on; }

bool Runtime::is_spmd() { return spmd_is_on; }

trace::ValuePtr Runtime::scattered(const void* data, const ir::Primitive& mark) {
  const Type& type = mark.results[0].stored;
  const auto value = std::make_shared<trace::Value>(std::make_shared<const Type>(type));
  value->settle(allocate(mark.sharding.shard_type(type).bytes(),
                         [&] { return compiler().devices.scatter(data, type, mark.sharding); }));
  return value;
}

void Runtime::mark(trace::Storage& storage, const ir::PrimitivePtr& mark) {
  if (trace::Capture::current() != nullptr || tape_.mark_of(storage) == mark)
    return tape().mark(storage, mark);
  const trace::Held value = tape_.contents_of(storage).value;
  const bool is_at_hand = value && value->settled && !value->is_in_flight && !value->error &&
                          !value->data_error && value->buffer.sharding().is_replicated();
  if (!is_at_hand) return tape_.mark(storage, mark);
  std::vector<std::byte> copy(value->buffer.is_staged() ? 0 : value->type->bytes());
  if (!copy.empty()) client_.download(value->buffer, *value->type, 0, copy);
  tape_.mark(storage, mark, scattered(copy.empty() ? value->buffer.data() : copy.data(), *mark));
}

std::optional<ShardedShape> Runtime::sharding_of(trace::Storage& storage) {
  if (const ir::PrimitivePtr mark = tape().mark_of(storage))
    return ShardedShape{mark->results[0].stored.dims, mark->sharding};
  if (trace::Capture::current() != nullptr) return std::nullopt;
  const auto [value, pending, type] = tape_.contents_of(storage);
  if (!value || pending) return std::nullopt;
  launcher_->wait_until([&value = value] { return value->settled.load(); });
  if (value->error || value->buffer.is_staged()) return std::nullopt;
  return ShardedShape{value->type->dims, value->buffer.sharding()};
}

uintptr_t Runtime::address_of(trace::Storage& storage) {
  const trace::Held value = computed(storage);
  return value ? client_.address(value->buffer) : 0;
}

trace::Held Runtime::computed(trace::Storage& storage) {
  trace::Capture::refuse("read a tensor");
  trace::Tape::Contents contents = tape_.contents_of(storage);
  const trace::Held& value = contents.value;
  if (contents.pending) {
    const trace::Cause cause = cause_of_reading(*contents.type);
    check_may_cut(cause);
    tape_.cut_recording_of(*value.get(), cause);
    launcher_->wait_for_admission();
  }
  if (value) launcher_->wait_until([&] { return value->settled.load(); });
  if (value && value->is_in_flight) {
    run_on_launcher([this, wanted = value.get()] {
      if (wanted->is_in_flight) executor_.finish_launches();
    });
  }
  // A value is lost a moment before the refusal is noted.
  if (value && value->is_lost) wait();
  raise_refusal();
  if (value && value->error) {
    errors_.take_failure(launcher_->submitted());
    std::rethrow_exception(value->error);
  }
  errors_.raise_data_error(ErrorLog::Whose::kOwn, value ? value->data_error : nullptr);
  issue_warnings();
  return std::move(contents.value);
}

void Runtime::cut(const trace::Cause& cause) { cut(trace::Tape::Scope::kSync, cause); }

void Runtime::cut() {
  if (trace::must_stay_whole()) return;
  cut(trace::Tape::Scope::kOwn,
      trace::is_eager() ? trace::Cause::here(trace::Cause::kEager, "eager mode is on")
                        : trace::Cause::here(trace::Cause::kLength, "too many ops were waiting"));
}

void Runtime::cut(trace::Tape::Scope scope, const trace::Cause& cause) {
  trace::Capture::refuse("sync");
  check_may_cut(cause);
  const int64_t bytes = tape_.cut(scope, cause);
  launcher_->help();
  if (client_.memory().may_refuse(bytes)) launcher_->wait_for_admission();
  launcher_->wait_for_all_but(kCutsInFlight);
  raise_refusal();
}

pjrt::Buffer Runtime::allocate(int64_t bytes, const std::function<pjrt::Buffer()>& make) {
  if (trace::Capture::current() != nullptr || trace::must_stay_whole()) return make();
  raise_refusal();
  int64_t most_dead = client_.memory().limit() / kDeadShareOfLimit;
  if (client_.is_cpu()) most_dead = std::min(most_dead, kDeadBytesOnHost);
  const int64_t dead = tape_.dead_bytes_before_upload(bytes, most_dead / 4);
  if (dead > most_dead) {
    cut(trace::Tape::Scope::kOwn,
        trace::Cause::here(trace::Cause::kMemory, "it kept too many dropped tensors alive"));
    launcher_->wait_for_all_but(dead > 2 * most_dead ? 0 : 1);
  }
  try {
    return make();
  } catch (const pjrt::OutOfMemory&) {
    tape_.cut(trace::Tape::Scope::kAll,
              trace::Cause::here(trace::Cause::kMemory, "an allocation was refused"));
    wait();
  }
  raise_refusal();
  return make();
}

void Runtime::cut_if_effects_pending() {
  if (tape_.progress_with_effect() == 0) return;
  const trace::Cause cause =
      trace::Cause::here(trace::Cause::kPeers, "this rank had to wait for others");
  check_may_cut(cause);
  tape_.cut(trace::Tape::Scope::kEffects, cause);
  launcher_->help();
}

Runtime::Completion Runtime::mark_completion(const trace::Cause& cause) {
  trace::Capture::refuse("sync");
  check_may_cut(cause);
  tape_.cut(trace::Tape::Scope::kSync, cause);
  const auto ended = std::make_shared<std::promise<std::chrono::steady_clock::time_point>>();
  launcher_->submit([this, ended] {
    executor_.finish_launches();
    ended->set_value(std::chrono::steady_clock::now());
  });
  return ended->get_future();
}

void Runtime::wait() {
  launcher_->wait_for_all_but(0);
  if (executor_.has_launches()) run_on_launcher([this] { executor_.finish_launches(); });
}

void Runtime::compile_pending() {
  trace::Capture::refuse("compile a program");
  const auto cut = std::make_shared<trace::Cut>(tape_.preview());
  cut->cause = trace::Cause::here(trace::Cause::kAsked, "it was compiled ahead of its run");
  run_on_launcher([this, cut] { executor_.compile(*cut); });
}

void Runtime::discard_pending() {
  if (tape_.progress_with_effect() != 0) {
    throw std::runtime_error("pending work cannot be discarded while a collective is part of it");
  }
  tape_.take().whole.fail(std::make_exception_ptr(
      std::runtime_error("the ops that would have computed this tensor were discarded")));
}

bool Runtime::records_for_accelerator() const { return !client_.is_cpu() || is_analyzing_; }

ir::Computation Runtime::withdraw_pending() {
  trace::Recording recording = tape_.take();
  const bool has_effect = std::ranges::any_of(recording.whole.graph.nodes,
                                              &ir::Primitive::has_effect, &ir::Node::primitive);
  trace::Cut cut = recording.whole;
  cut.prepare_preview();
  std::vector<int64_t> transactions;
  for (const trace::Recording::Transaction& each : recording.transactions)
    transactions.push_back(each.id);
  recording.withdraw(std::make_exception_ptr(
      std::runtime_error("this tensor was made by a step that was analyzed, and never ran")));
  tape_.undo(recording);
  trace::UserThread::current()->transaction = 0;
  kCallbacks->roll_back(transactions);
  if (has_effect) throw std::invalid_argument("a step with collectives cannot be analyzed");
  return compile::ScalarPlan(cut.graph, nullptr).bind(cut.computation());
}

size_t Runtime::cached_program_count() {
  const auto count = std::make_shared<size_t>();
  run_on_launcher([this, count] { *count = executor_.cached_program_count(); });
  return *count;
}

void Runtime::set_disk_cache(std::optional<compile::DiskCache> cache) {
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
  errors_.raise_data_error(whose);
}

void Runtime::raise_refusal(ErrorLog::Whose whose) {
  const trace::UserThreadPtr thread = errors_.refused_thread(whose);
  if (!thread) return;
  tape_.cut_recording_of(*thread, {trace::Cause::kMemory, "memory had run out"});
  wait();
  std::optional<Refusal> refusal = errors_.take_refusal(*thread);
  if (!refusal) return;
  std::vector<int64_t> transactions;
  for (const trace::Recording& recording : std::views::reverse(refusal->cancelled)) {
    tape_.undo(recording);
    for (const trace::Recording::Transaction& each : recording.transactions)
      transactions.push_back(each.id);
  }
  refusal->cancelled.clear();
  thread->transaction = 0;
  kCallbacks->roll_back(transactions);
  std::rethrow_exception(refusal->error);
}

void Runtime::issue_warnings() {
  for (const std::string& message : take_warnings()) kCallbacks->warn(message);
}

void Runtime::run_in_order(std::function<void()> task) {
  trace::Capture::refuse("wait for other ranks");
  cut_if_effects_pending();
  run_on_launcher(std::move(task));
}

void Runtime::run_on_launcher(std::function<void()> task) {
  const auto job = std::make_shared<std::packaged_task<void()>>(std::move(task));
  std::future<void> outcome = job->get_future();
  launcher_->wait_for(launcher_->submit([job] { (*job)(); }));
  outcome.get();
}

void Runtime::check_may_cut(const trace::Cause& cause) {
  if (trace::must_stay_whole() && !tape_.is_empty()) {
    throw std::runtime_error("full_graph=True allows only one program, but it would end because " +
                             cause.text);
  }
}

void Runtime::submit(trace::Recording recording) {
  trace::add_to_regions(*recording.thread, recording.whole.graph);
  ExecutorChoice choice = choice_;
  // A run that resumes from a checkpoint cannot know what the first had come to compile.
  const bool is_deterministic = kCallbacks->wants_determinism();
  if (choice == ExecutorChoice::kAuto && is_deterministic) choice = ExecutorChoice::kInterpret;
  const Placement::Choice place =
      choice == ExecutorChoice::kAuto || choice == ExecutorChoice::kInterpret
          ? placement_.choose(recording.whole.graph)
          : Placement::Choice{Launcher::Start::kAtOnce};
  const auto taken = std::make_shared<trace::Recording>(std::move(recording));
  const auto run = [this, choice, place, taken, is_deterministic] {
    idle_ticks_ = 0;
    executor_.set_deterministic(is_deterministic);
    executor_.run(std::move(*taken), choice, *launcher_);
    if (place.start == Launcher::Start::kByWait && executor_.was_hot())
      placement_.note_compiled(place.fingerprint);
  };
  launcher_->submit(run, place.start);
}

void Runtime::watch_effects() {
  const auto now = std::chrono::steady_clock::now();
  const uint64_t progress = tape_.progress_with_effect();
  if (std::exchange(watched_progress_, progress) != progress) {
    watched_since_ = now;
  } else if (progress != 0 && now - watched_since_ >= kEffectPatience) {
    ++counter("WatchdogCut");
    tape_.cut(trace::Tape::Scope::kEffects,
              {trace::Cause::kPeers, "a collective had kept other ranks waiting"});
    launcher_->help();
  }
}

}  // namespace torch_pjrt::runtime
