// One rank's place in a group, as its nodes need it.
#pragma once

#include "transport/engine.h"

namespace torch_pjrt::distributed {

// Each device has its own, since its launcher is the one thread that waits on it.
transport::Engine& engine_of(int device);

struct Group {
  // Returns the collective's number.
  int64_t run(const transport::Collective& collective, const void* input, void* output,
              transport::Timeout timeout = std::nullopt) const;

  transport::Engine& engine;
  transport::GroupId id;
  int64_t rank;
  // The group's ranks as the user numbers them.
  Dims members;
  int64_t name_hash;
};

}  // namespace torch_pjrt::distributed
