// An evaluation's arrays as CPU tensors, which share their memory.
#pragma once

#include <ATen/core/Tensor.h>

#include "ir/evaluation.h"

namespace torch_pjrt::interpret {

at::Tensor tensor_at(std::byte* data, const ir::Geometry& view);
// For the memory of a result, which is row-major if its geometry is not dense.
at::Tensor stored_tensor_at(std::byte* data, const ir::Geometry& result);

inline at::Tensor operand_tensor(const ir::Evaluation& call, size_t operand) {
  return tensor_at(call.operands[operand].data, call.operand_geometries[operand]);
}
// Allocates the result if need be.
inline at::Tensor result_tensor(ir::Evaluation& call, size_t result) {
  return stored_tensor_at(call.allocate(result), call.result_geometries[result]);
}

// Makes a tensor that ATen has made into a result: by taking its memory if possible, else by a
// copy.
void set_result(ir::Evaluation& call, size_t result, const at::Tensor& made);

}  // namespace torch_pjrt::interpret
