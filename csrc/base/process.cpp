#include "base/process.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <iterator>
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

int64_t spare_mappings() {
  int64_t limit = 0;
  if (!(std::ifstream("/proc/sys/vm/max_map_count") >> limit)) limit = 65530;
  std::ifstream regions("/proc/self/maps");
  return limit * 2 / 3 - std::count(std::istreambuf_iterator<char>(regions), {}, '\n');
}

}  // namespace torch_pjrt
