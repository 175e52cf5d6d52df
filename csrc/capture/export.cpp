#include "capture/export.h"

#include <ATen/ATen.h>

#include "hlo/arrays.h"
#include "hlo/chlo.h"
#include "runtime/runtime.h"
#include "tensor/tensor.h"
#include "trace/capture.h"

namespace torch_pjrt::capture {
namespace {

Type type_of(const at::Tensor& tensor) {
  return {tensor::to_dtype(tensor.scalar_type()), tensor.sizes().vec()};
}

at::Tensor blank_array(const Type& type) {
  return tensor::new_tensor(ir::Geometry::contiguous(type));
}

at::Tensor downloaded(const pjrt::Client& client, const pjrt::Buffer& buffer, const Type& type) {
  at::Tensor host =
      at::empty(type.dims, at::dtype(tensor::to_scalar_type(type.dtype)).device(at::kCPU));
  if (type.numel() == 0) return host;
  client.download(buffer, type, 0, {static_cast<std::byte*>(host.data_ptr()), host.nbytes()});
  return host;
}

// A primitive knows nothing of empty arrays, but the function's signature must have them.
std::string write_function(const trace::Capture::Captured& captured, const Tensors& arguments,
                           const Tensors& results) {
  hlo::Target target = captured.body->suited(hlo::portable_target());
  const auto is_double = [](const at::Tensor& array) {
    return real_of(type_of(array).dtype) == DType::kF64;
  };
  if (std::ranges::any_of(arguments, is_double) || std::ranges::any_of(results, is_double))
    target.narrows_doubles = false;
  ir::LoweringContext context(target);
  hlo::Builder& builder = context.builder;
  hlo::Ops operands;
  for (const at::Tensor& argument : arguments) {
    const hlo::Op parameter = builder.parameter(type_of(argument));
    if (argument.numel() != 0) operands.push_back(parameter);
  }
  for (const trace::ValuePtr& constant : captured.constants) {
    operands.push_back(builder.parameter(*constant->type));
  }
  hlo::Ops keys;
  while (std::ssize(keys) < captured.random_keys)
    keys.push_back(builder.parameter({DType::kI64, {}}));
  const hlo::Ops computed = captured.body->lower(context, operands, keys);
  hlo::Ops returned;
  auto next = computed.begin();
  for (const at::Tensor& result : results) {
    returned.push_back(result.numel() == 0 ? hlo::full(builder, type_of(result), 0)
                                           : reshape(*next++, result.sizes().vec()));
  }
  return builder.finish(returned);
}

}  // namespace

Exported export_function(const Tensors& examples,
                         const std::function<Tensors(const Tensors&)>& function) {
  const pjrt::Client& client = runtime::Runtime::get().client();
  trace::Capture capture;
  Tensors arguments;
  Tensors aliases;  // The function may change the shapes of those that it is given.
  for (const at::Tensor& example : examples) {
    arguments.push_back(blank_array(type_of(example)));
    aliases.push_back(arguments.back().alias());
    if (example.numel() != 0)
      capture.add_operand(tensor::storage_of(arguments.back()), type_of(example));
  }
  Tensors results;
  for (const at::Tensor& result : function(aliases)) {
    results.push_back(blank_array(type_of(result)).copy_(result));
  }
  Exported exported;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].numel() == 0 || !capture.is_changed(tensor::storage_of(arguments[i])))
      continue;
    exported.written_arguments.push_back(i);
    results.push_back(arguments[i]);
  }
  std::vector<trace::Capture::Result> wanted;
  for (const at::Tensor& result : results) {
    if (result.numel() != 0) wanted.push_back({&tensor::storage_of(result), type_of(result)});
  }
  const trace::Capture::Captured captured = capture.finish(wanted);
  exported.stablehlo = write_function(captured, arguments, results);
  exported.random_draws = captured.random_keys;
  for (const trace::ValuePtr& constant : captured.constants) {
    exported.constants.push_back(downloaded(client, constant->buffer, *constant->type));
  }
  return exported;
}

ImportedProgram::ImportedProgram(const std::string& stablehlo)
    : client_(runtime::Runtime::get().client()),
      executable_(client_.compile(stablehlo, runtime::Runtime::get().compile_options().overrides)) {
}

Tensors ImportedProgram::run(const Tensors& arguments) const {
  runtime::Runtime::get();  // It raises in a forked child.
  std::vector<pjrt::Buffer> buffers;
  std::vector<PJRT_Buffer*> inputs;
  for (const at::Tensor& argument : arguments) {
    const at::Tensor host = argument.cpu().resolve_conj().resolve_neg().contiguous();
    buffers.push_back(client_.upload(host.const_data_ptr(), type_of(host)));
    inputs.push_back(buffers.back().get());
  }
  Tensors results;
  for (const pjrt::Buffer& result :
       client_.execute(executable_, inputs, client_.output_count(executable_))) {
    results.push_back(downloaded(client_, result, client_.type_of(result)));
  }
  return results;
}

}  // namespace torch_pjrt::capture
