// The bodies of loops and branches, captured from functions of tensors.
#pragma once

#include "capture/export.h"
#include "ir/control_flow.h"

namespace torch_pjrt::capture {

struct CapturedBody {
  ir::Body body;
  // What it read from outside, as that was then.
  Tensors closure;
};

// Calls `function` once, on stand-ins of these types. None of them, nor a result, may be empty.
// Throws if it reads a value, writes to a tensor from outside or to an argument, or communicates.
CapturedBody capture_body(const std::vector<Type>& arguments,
                          const std::function<Tensors(const Tensors&)>& function);

// Records a node of the primitive that `make` gives for the tensors' geometries.
Tensors record_primitive(const Tensors& operands,
                         const std::function<ir::PrimitivePtr(std::vector<ir::Geometry>)>& make);

}  // namespace torch_pjrt::capture
