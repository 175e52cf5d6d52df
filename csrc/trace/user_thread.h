// A thread of the user's program. Each has its own recording and its own errors, so that a loop
// makes the same programs whatever other threads do.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace torch_pjrt::trace {

struct UserThread {
  // A stretch of the program, such as the body of torch_xla.compile. See trace/modes.h.
  struct Region {
    bool must_stay_whole;
    std::optional<bool> is_eager_outside;
    uint64_t fingerprint = 0;
  };

  // The thread on whose behalf the calling thread works: normally itself.
  static const std::shared_ptr<UserThread>& current();
  static const std::shared_ptr<UserThread>& own();
  // `find` replaces own() as the answer of current(), for the sake of autograd's threads.
  static void set_finder(const std::shared_ptr<UserThread>& (*find)());

  const bool is_main = false;
  std::atomic<bool> has_ended = false;
  // Whether it has ever launched its own work. One that has not is some other thread's helper.
  std::atomic<bool> has_launched = false;
  std::atomic<int64_t> syncs = 0;

  // While it is not zero, the nodes that are recorded run together or not at all.
  std::atomic<int64_t> transaction = 0;
  // The latest transaction that has got its memory.
  std::atomic<int64_t> admitted_transaction = 0;

  // Inside a region, this stands in for the process's eager mode.
  std::atomic<std::optional<bool>> is_eager_inside;
  // Guarded by the lock in trace/modes.cpp.
  std::vector<Region> regions;
};

using UserThreadPtr = std::shared_ptr<UserThread>;

}  // namespace torch_pjrt::trace
