#include "tensor/guard.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

#include "runtime/runtime.h"
#include "tensor/errors.h"

namespace torch_pjrt::tensor {
namespace {

// What a torch.Event holds. Unless it is timed, it ends no program until somebody asks about it.
struct Event {
  const runtime::Runtime::Completion& completion() {
    if (!marked.valid()) {
      marked = runtime->mark_completion(
          trace::Cause::here(trace::Cause::kAsked, "an event was timed or waited for"));
    }
    return marked;
  }

  runtime::Runtime* runtime;
  runtime::Runtime::Completion marked;
};

runtime::Runtime& runtime_of(c10::Device device) {
  const DeviceScope scope(checked_index(device));
  return runtime::Runtime::get();
}

// All streams are the default one, since work runs in the order it was recorded.
struct DeviceGuard final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::XLA> {
  c10::Device getDevice() const override { return xla_device(); }
  // Autograd's threads call this for the sake of other devices too, which must not start these.
  void setDevice(c10::Device device) const override {
    const bool is_expected = device.index() > 0 && device.index() < deviceCount();
    current_device = is_expected ? c10::DeviceIndex{device.index()} : checked_index(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = static_cast<uint8_t>(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = xla_device();
    setDevice(device);
    return before;
  }
  // Autograd makes its threads by this, once, and may ask before any device is used. They then ask
  // at each node of any device's backward pass, so the estimate, which runs Python, is made once.
  c10::DeviceIndex deviceCount() const noexcept override {
    static std::atomic<int> count = 0;
    if (count == 0 || runtime::Runtime::if_running() != nullptr)
      count = runtime::Runtime::expected_device_count();
    return static_cast<c10::DeviceIndex>(count);
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : xla_device());
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStream(device);
  }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Event now{&runtime_of(stream.device())};
    synchronizeEvent(&now);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    Event now{&runtime_of(stream.device())};
    if (flag == c10::EventFlag::BACKEND_DEFAULT) now.completion();  // It is timed.
    delete static_cast<Event*>(std::exchange(*event, new Event(std::move(now))));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* event) const override {
    return event == nullptr || static_cast<Event*>(event)->completion().wait_for(
                                   std::chrono::seconds(0)) == std::future_status::ready;
  }
  void synchronizeEvent(void* event) const override {
    if (event == nullptr) return;
    auto& recorded = *static_cast<Event*>(event);
    recorded.completion();
    recorded.runtime->wait();
    with_torch_errors([&] { recorded.runtime->raise_unreported(); });
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    const auto time_of = [](void* event) { return static_cast<Event*>(event)->completion().get(); };
    return std::chrono::duration<double, std::milli>(time_of(end) - time_of(start)).count();
  }
};

void find_device(const c10::OperatorHandle& op, const c10::IValue& value,
                 std::optional<c10::Device>& found) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) find_device(op, item, found);
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_xla()) return;
  const c10::Device device = value.toTensor().device();
  TORCH_CHECK(found.value_or(device) == device,
              "Expected all tensors to be on the same device, but found at least two devices, ",
              found.value_or(device), " and ", device, "! (in ", op.operator_name(), ")");
  found = device;
}

}  // namespace

int checked_index(c10::Device device) {
  if (device.index() <= 0) return device.has_index() ? 0 : current_device;
  const int count = runtime::Runtime::device_count();
  TORCH_CHECK(count > 1, "this process has one xla device, xla:0, but got ", device);
  TORCH_CHECK(device.index() < count, "this process has the devices xla:0 to xla:", count - 1,
              ", but got ", device);
  return device.index();
}

DeviceScope on_device_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (const c10::IValue& value : arguments) find_device(op, value, found);
  for (const c10::IValue& value : arguments) {
    if (!found && value.isDevice() && value.toDevice().is_xla()) found = value.toDevice();
  }
  return DeviceScope(found ? checked_index(*found) : current_device);
}

C10_REGISTER_GUARD_IMPL(XLA, DeviceGuard)

}  // namespace torch_pjrt::tensor
