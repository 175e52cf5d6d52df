// The ranks within this process, and the devices that each owns. Normally the process is one rank,
// which owns them all. When ranks are threads, each owns one.
#pragma once

#include <atomic>

#include "base/devices.h"

namespace torch_pjrt {

// Identifies a rank among those of this process. It is no device index, nor a rank in a group.
enum class LocalRank : int {};  // NOLINT(performance-enum-size)

inline std::atomic<bool> ranks_are_threads = false;

inline LocalRank owner_of(int device) { return LocalRank{ranks_are_threads ? device : 0}; }
// The rank for which this thread works. Launchers and autograd's threads know only their device.
inline LocalRank current_rank() { return owner_of(current_device); }
inline bool is_own_device(int device) { return owner_of(device) == current_rank(); }

}  // namespace torch_pjrt
