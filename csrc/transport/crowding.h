// Two ranks that wake each other are often put on one core, where they then take turns while
// another core idles. As they only yield, the kernel takes many milliseconds to part them.
#pragma once

#include <chrono>
#include <cstddef>

namespace torch_pjrt::transport {

class Crowding {
 public:
  // Lets other threads run, and says whether any did.
  static bool yield();
  // Moves this thread to another of its cores, if it has one for each of the host's `ranks` and
  // has not just tried that. Its affinity stays as it was.
  void leave_core(size_t ranks);

 private:
  std::chrono::steady_clock::time_point last_tried_;
};

}  // namespace torch_pjrt::transport
