// Sharing a kernel's work out between XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cpu/kernel.h"

namespace torch_pjrt::cpu {

struct Range {
  // Part `index` of `parts` of 0 to `total`, which meet at multiples of `unit`.
  static Range part(int64_t index, int64_t parts, int64_t total, int64_t unit = 1) {
    const int64_t units = (total + unit - 1) / unit;
    const int64_t start = std::min(units * index / parts * unit, total);
    return {start, std::min(units * (index + 1) / parts * unit, total) - start};
  }
  int64_t end() const { return start + size; }

  int64_t start;
  int64_t size;
};

constexpr int64_t parts_in(int64_t total, int64_t most) { return (total + most - 1) / most; }

// An element that passes through memory takes about as long as this many multiplications.
constexpr int64_t kElementCost = 32;

// How many threads are worth waking for so many multiplications.
inline int64_t threads_for(const KernelCall& call, int64_t multiplications) {
  return std::clamp<int64_t>(multiplications >> 21, 1, call.threads.size());
}

// Each thread takes the next task when it is free.
template <typename Work>
void for_each_task(const KernelCall& call, int64_t threads, int64_t tasks, const Work& work) {
  std::atomic<int64_t> next = 0;
  const auto take_tasks = [&](int64_t) {
    for (int64_t task = next++; task < tasks; task = next++) work(task);
  };
  threads = std::min(threads, tasks);
  threads <= 1 ? take_tasks(0) : call.threads.run(threads, take_tasks);
}

// Calls `work` with ranges that together make up `count` items of `size` elements.
template <typename Work>
void for_each_range(const KernelCall& call, int64_t count, int64_t size, const Work& work) {
  const int64_t threads = threads_for(call, count * size * kElementCost);
  const int64_t tasks = std::min(threads == 1 ? 1 : 4 * threads, count);
  for_each_task(call, threads, tasks, [&](int64_t task) { work(Range::part(task, tasks, count)); });
}

}  // namespace torch_pjrt::cpu
