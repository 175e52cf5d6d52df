#include "transport/crowding.h"

#include <sched.h>

#include <utility>

namespace torch_pjrt::transport {

bool Crowding::yield() {
  constexpr std::chrono::microseconds kLongestAlone(5);
  const auto start = std::chrono::steady_clock::now();
  sched_yield();
  return std::chrono::steady_clock::now() - start > kLongestAlone;
}

void Crowding::leave_core(size_t ranks) {
  constexpr std::chrono::milliseconds kShortestStay(2);
  const auto now = std::chrono::steady_clock::now();
  if (now - last_tried_ < kShortestStay) return;
  last_tried_ = now;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0 ||
      std::cmp_less(CPU_COUNT(&allowed), ranks))
    return;
  cpu_set_t others = allowed;
  CPU_CLR(sched_getcpu(), &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0)
    sched_setaffinity(0, sizeof(allowed), &allowed);
}

}  // namespace torch_pjrt::transport
