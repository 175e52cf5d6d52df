// Which of the process's devices a thread works on. They count from zero, as "xla:0" does.
#pragma once

#include <utility>

namespace torch_pjrt {

inline thread_local int current_device = 0;

class DeviceScope {
 public:
  explicit DeviceScope(int device) : outer_(std::exchange(current_device, device)) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { current_device = outer_; }

 private:
  int outer_;
};

}  // namespace torch_pjrt
