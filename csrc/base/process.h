#pragma once

#include <cstdint>

namespace torch_pjrt {

// From now on, a forked child knows that it is one.
void watch_for_forks();
// Such a child has none of our threads and may have inherited their locks: it must touch nothing.
bool is_forked_child();

// How many more regions this process should map: Linux limits them, and a third is kept back.
int64_t spare_mappings();

// Holds a process-wide object that is never destroyed, since threads may still use it during exit.
template <typename T>
class NoDestructor {
 public:
  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }

 private:
  T* object_ = new T();
};

}  // namespace torch_pjrt
