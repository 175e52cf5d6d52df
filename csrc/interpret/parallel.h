#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "cpu/kernel.h"

namespace torch_pjrt::interpret {

// Calls `work` with each number below `count`, on ATen's threads.
void in_parallel(int64_t count, c10::function_ref<void(int64_t)> work);
// The same threads, for the tuned kernels.
const cpu::ThreadPool& aten_threads();

// Follows work that a backward pass may have done on autograd's thread, which keeps no OpenMP team.
void release_threads_of_autograd();

}  // namespace torch_pjrt::interpret
