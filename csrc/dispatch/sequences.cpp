#include "dispatch/sequences.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <span>

#include "base/metrics.h"
#include "dispatch/cpu_run.h"
#include "dispatch/fallback.h"
#include "runtime/runtime.h"
#include "tensor/errors.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"
#include "tensor/transfer.h"
#include "trace/capture.h"

namespace torch_pjrt::dispatch {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 18;

bool is_small_and_whole(const at::Tensor& tensor) {
  return at::isIntegralType(tensor.scalar_type(), true) && tensor.numel() <= kMostElements;
}

// One more or less, for a sequence that is shifted or appended to.
bool spans(const at::Tensor& tensor, int64_t length) {
  return std::ranges::any_of(tensor.sizes(),
                             [&](int64_t size) { return std::abs(size - length) <= 1; });
}

void for_each_tensor(std::span<const c10::IValue> values,
                     c10::function_ref<void(const at::Tensor&)> visit) {
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_xla()) visit(tensor);
      return tensor;
    });
  }
}

// A window of fixed size gets a storage of its own, whose size is fixed too. Work on the whole
// sequence has to be compiled again, so it starts a new program and spares what came before.
at::Tensor for_the_device(const at::Tensor& tensor) {
  const int64_t length = tensor.is_xla() ? tensor::sequence_of(tensor).length() : 0;
  if (length == 0) return tensor;
  if (!spans(tensor, length)) return tensor::to_device(tensor::to_host(tensor).clone());
  tensor::with_torch_errors([] { runtime::Runtime::get().cut(); });
  return tensor;
}

}  // namespace

void watch_append(const torch::jit::Stack& stack) {
  const c10::ArrayRef<c10::IValue> parts = stack[stack.size() - 2].toListRef();
  if (parts.size() != 2 || trace::Capture::current() != nullptr) return;
  const at::Tensor& head = parts[0].toTensor();
  const DeviceScope scope = tensor::on_device_of(head);
  if (!head.is_xla() || head.numel() <= parts[1].toTensor().numel() ||
      !tensor::sequence_of(head).was_appended_to ||
      runtime::Runtime::get().tape().contents_of(tensor::storage_of(head)).pending) {
    return;
  }
  const int64_t axis = c10::maybe_wrap_dim(stack.back().toInt(), head.dim());
  if (head.size(axis) > 2) tensor::sequence_of(head).set_length(head.size(axis));
}

void note_appended(const at::Tensor& result) {
  if (is_small_and_whole(result)) tensor::sequence_of(result).was_appended_to = true;
}

bool run_if_bookkeeping(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const auto arguments = std::span(stack).last(declared.size());
  int64_t length = 0;
  bool is_bookkeeping = std::ranges::none_of(declared, takes_generator);
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    length = std::max(length, tensor::sequence_of(tensor).length());
    is_bookkeeping = is_bookkeeping && is_small_and_whole(tensor);
  });
  if (length == 0) return false;
  if (!is_bookkeeping) {
    for (size_t i = 0; i < declared.size(); ++i) {
      if (!is_written(declared[i])) arguments[i] = map_tensors(arguments[i], for_the_device);
    }
    return false;
  }
  run_on_cpu(op, &stack);
  ++counter("SequenceOpsOnHost");
  for_each_tensor(std::span(stack).last(op.schema().returns().size()),
                  [&](const at::Tensor& result) {
                    if (is_small_and_whole(result) && spans(result, length))
                      tensor::sequence_of(result).set_length(length);
                  });
  return true;
}

}  // namespace torch_pjrt::dispatch
