#include "dispatch/fallback.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <mutex>
#include <set>

#include "base/metrics.h"
#include "dispatch/cpu_run.h"
#include "interpret/parallel.h"
#include "runtime/runtime.h"
#include "tensor/generator.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"
#include "tensor/transfer.h"
#include "trace/capture.h"

namespace torch_pjrt::dispatch {
namespace {

// The schemas of the batch norms do not admit that they write their running statistics.
bool may_write(const c10::Argument& argument) {
  return is_written(argument) || argument.name() == "running_mean" ||
         argument.name() == "running_var";
}

bool is_first_fallback(const std::string& name) {
  static std::mutex mutex;
  static std::set<std::string> seen;
  std::scoped_lock lock(mutex);
  return seen.insert(name).second;
}

// Checks the devices, and returns a CPU generator that follows the xla one if the op draws from it.
std::optional<at::Generator> inspect(const c10::OperatorHandle& op,
                                     c10::ArrayRef<c10::IValue> values) {
  std::optional<at::Generator> generator;
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    TORCH_CHECK_NOT_IMPLEMENTED(argument.alias_info() == nullptr || is_written(argument),
                                op.operator_name(), " makes a view that the xla device lacks");
    if (takes_generator(argument)) {
      generator = at::detail::createCPUGenerator(
          tensor::next_random_key(values[i].toOptional<at::Generator>()));
    }
    map_tensors(values[i], [&](const at::Tensor& tensor) {
      if (!tensor.is_xla()) check_host_operand(op, argument, tensor);
      return tensor;
    });
  }
  return generator;
}

bool has_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (!is_written(op.schema().arguments()[i]) || !values[i].isTensor()) continue;
    for (const c10::IValue& other : values) {
      if (!other.isTensor() || !other.toTensor().defined()) continue;
      if (has_partial_overlap(values[i].toTensor(), other.toTensor())) return true;
    }
  }
  return false;
}

void write_back(const CpuRun& run) {
  for (const auto& [original, host, argument] : run.pairs()) {
    if (!may_write(*argument)) continue;
    if (original.sizes() != host.sizes())
      tensor::set_geometry(original, host.sizes(), host.strides());
    tensor::write_from_host(original, host);
  }
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const c10::ArrayRef<c10::IValue> values = torch::jit::last(*stack, count);
  const DeviceScope device = tensor::on_device_of(op, values);
  AliasedStandIns aliased(tensor::to_host);
  const bool overlaps = has_overlap(op, values);
  const CpuRun run(
      op, values,
      [&](const at::Tensor& tensor, const c10::Argument& argument) -> at::Tensor {
        if (overlaps) return aliased(tensor, argument);
        if (!argument.is_out()) return tensor::to_host(tensor);
        return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(),
                                             tensor.scalar_type());
      },
      inspect(op, values));
  write_back(run);
  torch::jit::drop(*stack, count);
  for (const c10::IValue& returned : run.returns()) {
    stack->push_back(map_tensors(returned, [&](const at::Tensor& host) {
      if (const auto position = run.position_of(host)) return run.pairs()[*position].original;
      TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == at::kStrided, op.operator_name(), " gives a ",
                                  host.layout(), " tensor, but xla tensors must be strided");
      return tensor::to_device(host);
    }));
  }
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  trace::Capture::refuse("run an op on the CPU");
  const std::string& name = op.operator_name().name;
  const DeviceScope device =
      tensor::on_device_of(op, torch::jit::last(*stack, op.schema().arguments().size()));
  const runtime::FallbackScope scope(name);
  run_on_cpu(op, stack);
  interpret::release_threads_of_autograd();
  ++counter(name);
  // Where new programs are interpreted, ending one costs next to nothing.
  if (!runtime::Runtime::get().interprets() && is_first_fallback(name)) {
    TORCH_WARN(op.operator_name(), " has no xla lowering for these arguments, so it runs on the ",
               "CPU, which ends the program being recorded");
  }
}

}  // namespace torch_pjrt::dispatch
