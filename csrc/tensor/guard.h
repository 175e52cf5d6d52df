// Which xla device a kernel works on. All below it uses the thread's current device.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "base/devices.h"

namespace torch_pjrt::tensor {

// The thread's current device, on which whatever is new is made.
inline c10::Device xla_device() {
  return {c10::DeviceType::XLA, static_cast<c10::DeviceIndex>(current_device)};
}

// The index of `device`, or of the current one if it has none. Throws if there is no such device.
int checked_index(c10::Device device);

inline DeviceScope on_device_of(const at::Tensor& tensor) {
  return DeviceScope(tensor.is_xla() ? tensor.get_device() : current_device);
}

// The one that all the xla tensors are on, else one that is named. Throws if they are on several.
DeviceScope on_device_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace torch_pjrt::tensor
