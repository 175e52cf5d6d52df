// The device's random generators. The state is a seed and an offset. Each random op takes a key
// made of the two when it is called, so its numbers do not depend on where cuts fall.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

#include "graph/template.h"

namespace torch_pjrt::device {

// That of the current device. Neither of these starts the runtime.
const at::Generator& default_generator();
// All of the process's, unless ranks are threads.
void seed_own_devices(uint64_t seed);
// Advances the generator, or the default one.
uint64_t next_random_key(const std::optional<at::Generator>& generator);
// A seed whose keys, from offset zero, are those that the default generator would give next.
int64_t continuing_seed();
// The same as a node's scalar. In a capture it stands for a key that each call draws.
graph::Scalar random_key_scalar(const std::optional<at::Generator>& generator);

}  // namespace torch_pjrt::device
