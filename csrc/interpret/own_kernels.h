// The ops that the interpreter does not leave to ATen: those with a tuned kernel, the random ones,
// which must follow the device's stream, and our own.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <map>

#include "interpret/direct_call.h"
#include "ir/evaluation.h"

namespace torch_pjrt::interpret {

struct OwnCall {
  // By its name in the schema. Null if this overload does not have it, or it is None.
  const c10::IValue* find(std::string_view name) const;
  const at::Tensor& tensor(size_t position) const { return arguments[position].toTensor(); }
  // Of two matrices, by a tuned kernel where that may serve.
  at::Tensor matmul(const at::Tensor& a, const at::Tensor& b) const;

  const c10::OperatorHandle& op;
  // CPU tensors stand in for the device's.
  const torch::jit::Stack& arguments;
  // The tensor to fill for one of the returned values.
  c10::function_ref<at::Tensor(size_t)> result;
  ir::Evaluation& evaluation;
  DirectCall& direct_call;
};

// Returns false, having written nothing, for arguments that it does not serve.
using OwnKernel = bool (*)(const OwnCall&);
// By the op's name, without its overload.
using OwnKernels = std::map<std::string, OwnKernel>;

// Null if the op has none.
OwnKernel own_kernel_of(const c10::OperatorHandle& op);

void add_convolution_kernels(OwnKernels& kernels);
void add_other_tuned_kernels(OwnKernels& kernels);
void add_product_kernels(OwnKernels& kernels);
void add_random_kernels(OwnKernels& kernels);
void add_recurrent_kernels(OwnKernels& kernels);

}  // namespace torch_pjrt::interpret
