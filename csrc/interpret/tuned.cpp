// The tuned kernels that are quicker than ATen's, called on ATen's threads.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <bit>
#include <cmath>

#include "cpu/kernels.h"
#include "interpret/own_kernels.h"
#include "interpret/parallel.h"
#include "tensor/tensor.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

class AtenThreads final : public cpu::ThreadPool {
 public:
  int64_t size() const override { return at::get_num_threads(); }
  void run(int64_t count, const std::function<void(int64_t)>& work) const override {
    in_parallel(count, work);
  }
};

// All the tensors must be contiguous.
void run_kernel(const cpu::Kernel& kernel, at::TensorList operands, at::TensorList results,
                c10::IntArrayRef config) {
  const auto arrays_of = [](at::TensorList tensors) {
    c10::SmallVector<cpu::Array, 10> arrays;
    for (const Tensor& each : tensors) {
      arrays.push_back({each.data_ptr(),
                        tensor::to_dtype(each.scalar_type()),
                        {each.sizes().data(), each.sizes().size()}});
    }
    return arrays;
  };
  kernel({arrays_of(operands), arrays_of(results), {config.data(), config.size()}, AtenThreads()});
}

// Whether all the operands are plain float32 arrays, and the results row-major ones.
bool suits_kernels(const OwnCall& call, bool needs_row_major = true) {
  const ir::Evaluation& evaluation = call.evaluation;
  const auto is_float32 = [](const ir::Geometry& array) { return array.dtype == DType::kF32; };
  const auto is_plain = [](const c10::IValue& value) {
    return !value.isTensor() || !value.toTensor().defined() ||
           (!value.toTensor().is_neg() && value.toTensor().numel() != 0);
  };
  return evaluation.may_use_tuned_kernels && std::ranges::all_of(call.arguments, is_plain) &&
         std::ranges::all_of(evaluation.operand_geometries, is_float32) &&
         std::ranges::all_of(evaluation.result_geometries, [&](const ir::Geometry& result) {
           return is_float32(result) &&
                  (!needs_row_major || std::ranges::is_sorted(result.stored_order));
         });
}

// A batch of matrices as it lies in memory, if it lies by rows or by columns.
struct Matrices {
  explicit Matrices(const Tensor& given) : stored(given.dim() == 2 ? given.unsqueeze(0) : given) {
    is_transposed = !stored.is_contiguous() && stored.stride(1) == 1;
    stored = (is_transposed ? stored.transpose(1, 2) : stored).contiguous();
  }

  Tensor stored;
  bool is_transposed;
};

bool suits_matmul_kernels(const Tensor& a, const Tensor& b) {
  // Below this, the cost is that of the call.
  constexpr int64_t kFewestMultiplications = int64_t{1} << 16;
  return a.size(-2) * a.size(-1) * b.size(-1) >= kFewestMultiplications && b.size(-1) >= 16;
}

void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b) {
  const int64_t rows = a.size(-2);
  const Tensor product = out.view({-1, rows, b.size(-1)});
  const Matrices right(b);
  if (rows < 4) {
    run_kernel(cpu::kThinMatmul, {a.contiguous().view({-1, rows, a.size(-1)}), right.stored},
               product, {right.is_transposed ? 0 : 1});
    return;
  }
  const Matrices left(a);
  run_kernel(cpu::kMatmul, {left.stored, right.stored}, product,
             {left.is_transposed ? 1 : 0, right.is_transposed ? 1 : 0});
}

// The factors are the arguments at `first` and after it.
bool multiply(const OwnCall& call, size_t first) {
  const Tensor& a = call.tensor(first);
  const Tensor& b = call.tensor(first + 1);
  if (!suits_matmul_kernels(a, b) || !suits_kernels(call)) return false;
  multiply_into(call.result(0), a, b);
  return true;
}

bool add_product(const OwnCall& call) {
  if (!call.arguments[3].toScalar().equal(1) || !call.arguments[4].toScalar().equal(1) ||
      !multiply(call, 1))
    return false;
  call.result(0).add_(call.tensor(0));
  return true;
}

// Empty unless the kernels of plain convolutions serve. `first` is the position of the strides.
Dims convolution_config(const OwnCall& call, size_t first, int64_t rank) {
  if (call.arguments[first + 3].toBool() || call.arguments[first + 5].toInt() != 1 ||
      !suits_kernels(call))
    return {};
  Dims config = {1};
  for (size_t i = first; i < first + 3; ++i) {
    Dims each = call.arguments[i].toIntVector();
    each.resize(rank - 2, each[0]);
    config = joined(std::move(config), each);
  }
  return config;
}

bool convolve(const OwnCall& call) {
  const int64_t rank = call.tensor(1).dim();
  const Dims config = convolution_config(call, 3, rank);
  if (config.empty()) return false;
  const Tensor output = call.result(0);
  run_kernel(cpu::kConvolution, {call.tensor(0).contiguous(), call.tensor(1).contiguous()}, output,
             config);
  if (call.find("bias") != nullptr)
    output.add_(call.tensor(2).reshape(joined({-1}, Dims(rank - 2, 1))));
  return true;
}

bool convolve_backward(const OwnCall& call) {
  const Dims config = convolution_config(call, 4, call.tensor(2).dim());
  if (config.empty()) return false;
  const Tensor grad = call.tensor(0).contiguous();
  if (const Tensor input = call.result(0); input.defined())
    run_kernel(cpu::kConvolutionInputGradient, {grad, call.tensor(2).contiguous()}, input, config);
  if (const Tensor weight = call.result(1); weight.defined())
    run_kernel(cpu::kConvolutionWeightGradient, {call.tensor(1).contiguous(), grad}, weight,
               config);
  if (Tensor bias = call.result(2); bias.defined())
    at::sum_out(bias, grad, other_axes(grad.dim(), {1}));
  return true;
}

template <bool kDecoupled>
bool adam(const OwnCall& call) {
  if (!suits_kernels(call) || call.find("amsgrad")->toBool() || call.find("maximize")->toBool() ||
      call.find("found_inf") != nullptr || call.find("grad_scale") != nullptr) {
    return false;
  }
  const auto only = [&](const char* name) -> Tensor {
    return call.find(name)->toListRef()[0].toTensor();
  };
  std::vector<Tensor> operands = {only("self"), only("exp_avgs"), only("exp_avg_sqs"),
                                  only("grads").contiguous()};
  std::array<double, 6> settings{};
  size_t next = 0;
  for (const char* name : {"lr", "beta1", "beta2", "weight_decay", "eps"}) {
    const c10::IValue& value = *call.find(name);
    settings.at(next++) = value.isTensor() ? value.toTensor().item<double>() : value.toDouble();
  }
  const Tensor steps = only("state_steps");
  settings.back() = steps.item<double>();
  std::vector<cpu::Array> arrays;
  const int64_t count = operands[0].numel();
  for (const Tensor& each : operands) arrays.push_back({each.data_ptr(), DType::kF32, {&count, 1}});
  for (double& setting : settings) arrays.push_back({&setting, DType::kF64, {}});
  const int64_t config = kDecoupled ? 1 : 0;
  cpu::kAdam({arrays, std::span(arrays).first(3), {&config, 1}, AtenThreads()});
  return true;
}

// The kernel has positions before heads. With `kBackward`, the output's gradient comes first.
template <bool kBackward>
bool attend(const OwnCall& call) {
  const Tensor& query = call.find("query")->toTensor();
  if (query.size(2) < 4 || !suits_kernels(call, false)) return false;
  std::vector<Tensor> operands;
  const std::array names = {"query", "key", "value", "out", "logsumexp", "grad_out"};
  for (const char* name : std::span(names).first(kBackward ? 6 : 3))
    operands.push_back(call.find(name)->toTensor().transpose(1, 2).contiguous());
  const c10::IValue* bias = call.find("attn_mask");
  if (bias != nullptr) {
    Tensor mask = bias->toTensor();
    while (mask.dim() < 4) mask = mask.unsqueeze(0);
    for (int64_t axis = 0; axis < 3; ++axis)
      mask = mask.stride(axis) == 0 ? mask.narrow(axis, 0, 1) : mask;
    operands.push_back(mask.expand({-1, -1, -1, operands[1].size(1)}).contiguous());
  }
  std::vector<Tensor> wanted;
  std::vector<Tensor> results;
  for (size_t i = 0; i < (kBackward ? 3 : 2); ++i) {
    wanted.push_back(call.result(i).transpose(1, 2));
    results.push_back(
        wanted[i].is_contiguous() ? wanted[i] : at::empty(wanted[i].sizes(), wanted[i].options()));
  }
  const c10::IValue* scale = call.find("scale");
  const double factor =
      scale != nullptr ? scale->toDouble() : 1 / std::sqrt(static_cast<double>(query.size(3)));
  run_kernel(kBackward ? cpu::kAttentionBackward : cpu::kAttention, operands, results,
             {std::bit_cast<int64_t>(factor), call.find("is_causal")->toBool() ? 1 : 0,
              bias != nullptr ? 1 : 0});
  for (size_t i = 0; i < results.size(); ++i) wanted[i].copy_(results[i]);
  return true;
}

}  // namespace

Tensor OwnCall::matmul(const Tensor& a, const Tensor& b) const {
  if (!evaluation.may_use_tuned_kernels || a.scalar_type() != at::kFloat ||
      !suits_matmul_kernels(a, b))
    return a.mm(b);
  Tensor product = at::empty({a.size(0), b.size(1)}, a.options());
  multiply_into(product, a, b);
  return product;
}

void add_tuned_kernels(OwnKernels& kernels) {
  kernels["aten::mm"] =
      kernels["aten::bmm"] = [](const OwnCall& call) { return multiply(call, 0); };
  kernels["aten::addmm"] = kernels["aten::baddbmm"] = add_product;
  kernels["aten::convolution"] = convolve;
  kernels["aten::convolution_backward"] = convolve_backward;
  kernels["aten::_fused_adam_"] = adam<false>;
  kernels["aten::_fused_adamw_"] = adam<true>;
  kernels["aten::_scaled_dot_product_flash_attention_for_cpu"] = attend<false>;
  kernels["aten::_scaled_dot_product_flash_attention_for_cpu_backward"] = attend<true>;
}

}  // namespace torch_pjrt::interpret
