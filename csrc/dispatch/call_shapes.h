#pragma once

#include <optional>
#include <vector>

#include "ir/geometry.h"

namespace torch_pjrt::dispatch {

// What a call does to the shapes of its tensors.
// Tensors are numbered: first the call's xla arguments, then the new ones.
struct CallShapes {
  struct Argument {
    bool is_out;
    bool is_resized;
  };

  std::vector<Argument> arguments;
  // Each tensor's, after the call.
  std::vector<ir::Geometry> geometries;
  // Absent where the op returns no tensor.
  std::vector<std::optional<size_t>> returns;
};

}  // namespace torch_pjrt::dispatch
