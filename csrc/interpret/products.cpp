// Matmul and attention, where the tuned kernels are quicker than ATen's.
#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <bit>
#include <cmath>

#include "interpret/tuned.h"
#include "tensor/tensor.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

bool is_summed_in_float32(const Tensor& x) {
  return at::toOpMathType(x.scalar_type()) == at::kFloat;
}

// The kernels can round their sums to bfloat16, but not to float16.
at::ScalarType rounded_type(const Tensor& result) {
  return result.scalar_type() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
}

// With AMX, ATen is quicker wherever arithmetic is the limit.
bool is_left_to_amx(const OwnCall& call, const Tensor& factor, int64_t shortest_side) {
  return call.evaluation.target.has_amx && factor.scalar_type() == at::kBFloat16 &&
         shortest_side >= cpu::kSmallestWideSide;
}

// A batch of matrices as it lies in memory, if it lies by rows or by columns.
struct Matrices {
  explicit Matrices(const Tensor& given)
      : stored(given), dims{given.dim() == 2 ? 1 : given.size(0), given.size(-2), given.size(-1)} {
    if (given.is_contiguous()) return;
    is_transposed = given.stride(-2) == 1 && dims[1] >= cpu::kSmallestWideSide;
    if (is_transposed) std::swap(dims[1], dims[2]);
    if (!is_transposed || given.dim() != 2 || given.stride(1) != dims[2])
      stored = (is_transposed ? given.mT() : given).contiguous();
  }
  cpu::Array array() const {
    return {stored.data_ptr(), tensor::to_dtype(stored.scalar_type()), dims};
  }

  Tensor stored;
  std::array<int64_t, 3> dims;
  bool is_transposed = false;
};

bool suits_matmul_kernel(const OwnCall& call, const Tensor& a, const Tensor& b) {
  // Below this, the cost is that of the call.
  constexpr int64_t kFewestMultiplications = int64_t{1} << 15;
  return a.numel() * b.size(-1) >= kFewestMultiplications && b.size(-1) >= 8 &&
         is_summed_in_float32(a) && !is_left_to_amx(call, b, a.size(-2)) && allows_kernels(call);
}

void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias = {},
                   const OwnCall* whole = nullptr) {
  const Matrices left(a);
  const Matrices right(b);
  c10::SmallVector<cpu::Array, 3> operands = {left.array(), right.array()};
  if (bias.defined())
    operands.push_back({bias.data_ptr(), tensor::to_dtype(bias.scalar_type()), bias.sizes()});
  run_kernel(cpu::kMatmul, operands, Matrices(out).array(),
             {left.is_transposed ? 1 : 0, right.is_transposed ? 1 : 0}, whole);
}

bool multiply(const OwnCall& call) {
  if (!suits_matmul_kernel(call, call.tensor(0), call.tensor(1))) return false;
  const Tensor wanted = call.result(0);
  const KernelResult result(wanted, rounded_type(wanted));
  multiply_into(result.written, call.tensor(0), call.tensor(1), {}, &call);
  result.finish();
  return true;
}

bool add_product(const OwnCall& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& b = call.tensor(2);
  if (!call.arguments[3].toScalar().equal(1) || !call.arguments[4].toScalar().equal(1) ||
      !suits_matmul_kernel(call, call.tensor(1), b)) {
    return false;
  }
  const bool is_bias = self.dim() == 1 && self.size(0) == b.size(-1) && self.is_contiguous();
  const Tensor wanted = call.result(0);
  const KernelResult result(wanted, is_bias ? rounded_type(wanted) : at::kFloat);
  if (is_bias) {
    multiply_into(result.written, call.tensor(1), b, self, &call);
  } else {
    multiply_into(result.written, call.tensor(1), b);
    result.written.add_(self);
  }
  result.finish();
  return true;
}

bool multiply_by_quantized(const OwnCall& call) {
  const KernelResult result(call.result(0), at::kFloat);
  if (allows_kernels(call)) {
    multiply_into(result.written, call.tensor(0), call.tensor(1).t());
  } else {  // ATen's own kernel crashes on some sizes.
    result.written.copy_(call.tensor(0).to(at::kFloat).mm(call.tensor(1).t().to(at::kFloat)));
  }
  result.written.mul_(call.tensor(2));
  result.finish();
  return true;
}

Tensor attention_mask(const Tensor& given, int64_t keys) {
  Tensor mask = given;
  while (mask.dim() < 4) mask = mask.unsqueeze(0);
  for (int64_t axis = 0; axis < 3; ++axis)
    mask = mask.stride(axis) == 0 ? mask.narrow(axis, 0, 1) : mask;
  return mask.expand({-1, -1, -1, keys}).to(at::kFloat).contiguous();
}

// With `kBackward`, the output's gradient comes first.
template <bool kBackward>
bool attend(const OwnCall& call) {
  const Tensor& query = call.tensor(kBackward ? 1 : 0);
  const bool is_thin = query.size(2) < cpu::kSmallestWideSide;
  if ((is_thin && kBackward) || !is_summed_in_float32(query) ||
      is_left_to_amx(call, query, query.size(2)) || !allows_kernels(call)) {
    return false;
  }
  // The wide kernels are of float32, and have positions before heads.
  const auto arranged = [&](const Tensor& x) { return is_thin ? x : x.transpose(1, 2); };
  c10::SmallVector<Tensor, 7> operands;
  const std::array names = {"query", "key", "value", "out", "logsumexp", "grad_out"};
  for (const char* name : std::span(names).first(kBackward ? 6 : 3)) {
    const Tensor x = arranged(call.find(name)->toTensor());
    const Tensor typed = is_thin ? x : x.to(at::kFloat);
    const bool is_taken = !is_thin && x.dim() == 4 && typed.stride(3) == 1;
    operands.push_back(is_taken ? typed : typed.contiguous());
  }
  const c10::IValue* mask = call.find("attn_mask");
  if (mask != nullptr)
    operands.push_back(attention_mask(mask->toTensor(), call.find("key")->toTensor().size(2)));
  c10::SmallVector<KernelResult, 3> results;
  c10::SmallVector<Tensor, 3> written;
  for (size_t i = 0; i < (kBackward ? 3 : 2); ++i) {
    const Tensor wanted = arranged(call.result(i));
    written.push_back(
        results.emplace_back(wanted, is_thin ? rounded_type(wanted) : at::kFloat).written);
  }
  const c10::IValue* scale = call.find("scale");
  const double factor =
      scale != nullptr ? scale->toDouble() : 1 / std::sqrt(static_cast<double>(query.size(3)));
  const cpu::Kernel& forward = is_thin ? cpu::kThinAttention : cpu::kAttention;
  run_on_tensors(kBackward ? cpu::kAttentionBackward : forward, operands, written,
                 {std::bit_cast<int64_t>(factor), call.find("is_causal")->toBool() ? 1 : 0,
                  mask != nullptr ? 1 : 0},
                 &call);
  for (const KernelResult& result : results) result.finish();
  return true;
}

}  // namespace

Tensor OwnCall::matmul(const Tensor& a, const Tensor& b) const {
  if (!suits_matmul_kernel(*this, a, b)) return a.mm(b);
  Tensor product = at::empty({a.size(0), b.size(1)}, a.options());
  multiply_into(product, a, b);
  return product;
}

void add_product_kernels(OwnKernels& kernels) {
  kernels["aten::mm"] = kernels["aten::bmm"] = multiply;
  kernels["aten::addmm"] = kernels["aten::baddbmm"] = add_product;
  kernels["aten::_weight_int8pack_mm"] = multiply_by_quantized;
  kernels["aten::_scaled_dot_product_flash_attention_for_cpu"] = attend<false>;
  kernels["aten::_scaled_dot_product_flash_attention_for_cpu_backward"] = attend<true>;
}

}  // namespace torch_pjrt::interpret
