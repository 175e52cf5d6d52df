// Memory for messages and partial results. It is the pool's, since faulting in fresh pages takes
// several times as long as moving their bytes.
#pragma once

#include <cstddef>
#include <memory>

#include "pjrt/host_memory.h"

namespace torch_pjrt::transport {

using Scratch = std::unique_ptr<std::byte[], decltype(&pjrt::free_block)>;

inline Scratch make_scratch(size_t bytes) {
  return {static_cast<std::byte*>(pjrt::allocate_block(static_cast<int64_t>(bytes))),
          &pjrt::free_block};
}

}  // namespace torch_pjrt::transport
