// Which of the process's devices a thread works on. They count from zero, as "xla:0" does.
#pragma once

#include <atomic>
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

// While it is set, each device belongs to one rank, which is a thread.
inline std::atomic<bool> ranks_are_threads = false;

// Tells apart the ranks within this process, for the state that each must have to itself.
inline int rank_in_process() { return ranks_are_threads ? current_device : 0; }

}  // namespace torch_pjrt
