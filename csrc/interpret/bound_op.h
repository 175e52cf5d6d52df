// An ATen op with the arguments of one signature, which evaluates a node by the CPU's kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <memory>

#include "interpret/own_kernels.h"
#include "ir/primitive.h"

namespace torch_pjrt::interpret {

struct BoundOp {
  // Tensors are numbered: first the call's xla arguments, then the new ones.
  struct Tensor {
    // After the call.
    ir::Geometry geometry;
    bool is_conj = false;
    bool is_neg = false;
    std::optional<size_t> operand;
    std::optional<size_t> result;
  };
  // A place among the arguments that each evaluation fills in.
  struct Hole {
    enum Kind : uint8_t { kTensor, kNumber, kHostTensor, kWrappedNumber };

    size_t argument;
    // Its position in the argument, if that is a list.
    std::optional<size_t> item;
    Kind kind;
    // Of the tensor, or of the first of its scalars.
    size_t index;
    c10::ScalarType dtype;
  };

  bool operator()(ir::Evaluation& call) const;

  // Tried first, if there is one: a loop that needs no tensors. It may decline.
  ir::Primitive::Evaluate loop;
  std::shared_ptr<DirectCall> direct_call = std::make_shared<DirectCall>();
  c10::OperatorHandle op;
  // The form that writes into memory of ours, if that is no slower.
  std::optional<c10::OperatorHandle> out_form;
  // Some out forms, such as the losses', need to resize their result, and ours cannot grow.
  std::shared_ptr<std::atomic<bool>> out_form_fails = std::make_shared<std::atomic<bool>>(false);
  // Tried before ATen's, if there is one.
  OwnKernel own_kernel = nullptr;
  // Whether ATen's kernel would give another result, as for a random op.
  bool needs_own_kernel = false;
  // Whether bad data can make it fail.
  bool checks_data = false;
  bool is_pointwise = false;
  torch::jit::Stack arguments;
  std::vector<Hole> holes;
  std::vector<Tensor> tensors;
  size_t argument_tensors = 0;
  std::vector<std::optional<size_t>> returns;
};

}  // namespace torch_pjrt::interpret
