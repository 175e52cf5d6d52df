#pragma once

#include <cstdint>

namespace torch_pjrt {

// From now on, a forked child knows that it is one.
void watch_for_forks();
// Such a child has none of our threads and may have inherited their locks: it must touch nothing.
bool is_forked_child();

struct Mappings {
  int64_t used;
  int64_t limit;
};
// The regions of this process's address space, and how many Linux allows.
Mappings count_mappings();

// A process-wide object that is never destroyed, since threads may still use it during exit.
template <typename T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

}  // namespace torch_pjrt
