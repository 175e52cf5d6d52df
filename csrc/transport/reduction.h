#pragma once

#include <cstddef>
#include <span>

#include "transport/collective.h"

namespace torch_pjrt::transport {

bool can_reduce(Reduction reduction, DType dtype);

// Folds `sources` in order, so that every rank gets the same bits. Half types are accumulated in
// float32 and rounded once. `out` may be one of the sources.
void reduce(Reduction reduction, DType dtype, std::span<const std::byte* const> sources,
            std::span<std::byte> out);

}  // namespace torch_pjrt::transport
