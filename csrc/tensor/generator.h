// The device's random generators. The state is a seed and an offset. Each random op takes a key
// made of the two when it is called, so its numbers do not depend on where cuts fall.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

#include "ir/scalar.h"

namespace torch_pjrt::tensor {

// The current device's generator. It does not start the runtime.
const at::Generator& default_generator();
// Seeds the default generators of this rank's devices, without starting the runtime.
void seed_own_devices(uint64_t seed);
// Advances the generator, or the default one.
uint64_t next_random_key(const std::optional<at::Generator>& generator);
// A seed whose keys, from offset zero, are those that the default generator would give next.
int64_t continuing_seed();
// The next key, as a node's scalar. In a capture it stands for a key that each call draws.
ir::Scalar random_key_scalar(const std::optional<at::Generator>& generator);

}  // namespace torch_pjrt::tensor
