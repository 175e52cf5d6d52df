// Hands the timeline to Kineto, the library behind torch.profiler, as one of its child profilers.
#define FMT_HEADER_ONLY
#define KINETO_NAMESPACE libkineto
#include <kineto/libkineto.h>
#include <kineto/output_base.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <optional>

#include "base/timeline.h"
#include "python/bindings.h"
#include "runtime/runtime.h"

namespace torch_pjrt::python {
namespace {

using libkineto::ActivityType;

// The kind that PyTorch keeps for the host side of a device that it does not know.
constexpr ActivityType kActivity = ActivityType::PRIVATEUSE1_RUNTIME;

// NOLINTBEGIN(readability-identifier-naming): these are Kineto's names.
class Session final : public libkineto::IActivityProfilerSession {
 public:
  void start() override {
    start_ = timeline_now();
    listener_.emplace();
  }

  // Waits for what has been launched, as the profiler does for a GPU.
  void stop() override {
    try {
      for (runtime::Runtime* runtime : runtime::Runtime::of_this_rank()) runtime->wait();
    } catch (const pybind11::error_already_set&) {
      PyErr_SetInterrupt();  // Kineto must be left to finish first.
    }
    if (listener_) spans_ = listener_->finish();
    listener_.reset();
  }

  void processTrace(libkineto::ActivityLogger& logger) override {
    for (const Span& span : spans_) {
      buffer_->emplace_activity(buffer_->span, kActivity, span.name);
      libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
      activity.startTime = std::max(span.start, start_);
      activity.endTime = span.start + span.duration;
      activity.device = getpid();
      activity.resource = activity.threadId = span.row;
      activity.log(logger);
    }
  }

  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    std::map<int32_t, std::string> titles;
    for (const Span& span : spans_) {
      if (!span.row_title.empty()) titles[span.row] = span.row_title;
    }
    std::vector<libkineto::ResourceInfo> rows;
    for (const auto& [row, title] : titles) {
      // The order of these three differs between releases of PyTorch.
      libkineto::ResourceInfo& info = rows.emplace_back(libkineto::ResourceInfo{0, 0, 0, title});
      info.id = info.sortIndex = row;
      info.deviceId = getpid();
    }
    return rows;
  }

  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::exchange(buffer_, std::make_unique<libkineto::CpuTraceBuffer>());
  }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<std::string> errors() override { return {}; }

 private:
  int64_t start_ = 0;
  std::optional<Listener<Span>> listener_;
  std::vector<Span> spans_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const std::set<ActivityType>& availableActivities() const override { return activities_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const std::set<ActivityType>& /*wanted*/, const libkineto::Config& /*config*/) override {
    return std::make_unique<Session>();
  }
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t /*start*/, int64_t /*duration*/, const std::set<ActivityType>& wanted,
      const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "xla";
  std::set<ActivityType> activities_ = {kActivity};
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

void register_with_profiler() {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<Profiler>(); });
}

}  // namespace torch_pjrt::python
