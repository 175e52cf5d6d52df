#include "base/process.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

namespace torch_pjrt {
namespace {
std::atomic<bool> forked = false;
}

void watch_for_forks() {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { forked = true; }); });
}

bool is_forked_child() { return forked.load(std::memory_order_relaxed); }

}  // namespace torch_pjrt
