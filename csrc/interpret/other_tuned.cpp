// Ops along rows and columns, joins, GELU and a lookup's gradient, where the tuned kernels are
// quicker than ATen's.
#include <ATen/ATen.h>

#include <bit>

#include "interpret/tuned.h"
#include "tensor/tensor.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

bool is_contiguous(const ir::Geometry& view) { return view.dense && view.is_stored_row_major(); }

// A call whose arrays are all float32 and contiguous, as rows of one width.
class Rows {
 public:
  Rows(const OwnCall& call, int64_t width)
      : call_(call), dims_{width == 0 ? 0 : call.tensor(0).numel() / width, width} {}

  bool suit_kernels() const {
    constexpr int64_t kNarrowest = 32;
    return dims_[1] >= kNarrowest && suits_float32_kernels(call_) &&
           std::ranges::all_of(call_.evaluation.operand_geometries, is_contiguous) &&
           std::ranges::all_of(call_.evaluation.result_geometries, is_contiguous);
  }

  cpu::Array whole(const Tensor& x) const { return {x.data_ptr(), DType::kF32, dims_}; }
  cpu::Array row(const Tensor& x) const { return {x.data_ptr(), DType::kF32, {&dims_[1], 1}}; }
  cpu::Array column(const Tensor& x) const {
    return {x.data_ptr(), DType::kF32, {dims_.data(), 1}};
  }

 private:
  const OwnCall& call_;
  std::array<int64_t, 2> dims_;
};

void try_to_overwrite_first(const OwnCall& call) {
  if (call.evaluation.operands[0].data == call.tensor(0).data_ptr())
    call.evaluation.try_reuse(0, 0);
}

bool layer_norm(const OwnCall& call) {
  if (call.find("weight") == nullptr || call.find("bias") == nullptr) return false;
  const Rows rows(call, call.tensor(2).numel());
  if (!rows.suit_kernels()) return false;
  run_kernel(cpu::kLayerNorm,
             {rows.whole(call.tensor(0)), rows.row(call.tensor(2)), rows.row(call.tensor(3))},
             {rows.whole(call.result(0)), rows.column(call.result(1)), rows.column(call.result(2))},
             {std::bit_cast<int64_t>(call.find("eps")->toDouble())}, &call);
  return true;
}

bool layer_norm_backward(const OwnCall& call) {
  if (call.find("weight") == nullptr || call.evaluation.results.size() != 3) return false;
  const Rows rows(call, call.tensor(5).numel());
  if (!rows.suit_kernels()) return false;
  try_to_overwrite_first(call);
  run_kernel(cpu::kLayerNormBackward,
             {rows.whole(call.tensor(0)), rows.whole(call.tensor(1)), rows.row(call.tensor(5)),
              rows.column(call.tensor(3)), rows.column(call.tensor(4))},
             {rows.whole(call.result(0)), rows.row(call.result(1)), rows.row(call.result(2))}, {},
             &call);
  return true;
}

// Of no width, unless the op works along the last axis.
Rows softmax_rows(const OwnCall& call) {
  const Tensor& x = call.tensor(0);
  const int64_t axis = call.find("dim")->toInt();
  return {call, x.dim() > 0 && (axis == -1 || axis == x.dim() - 1) ? x.size(-1) : 0};
}

template <bool kLogarithm>
bool softmax(const OwnCall& call) {
  const Rows rows = softmax_rows(call);
  if (!rows.suit_kernels()) return false;
  try_to_overwrite_first(call);
  run_kernel(cpu::kSoftmax, rows.whole(call.tensor(0)), rows.whole(call.result(0)),
             {kLogarithm ? 1 : 0}, &call);
  return true;
}

template <bool kLogarithm>
bool softmax_backward(const OwnCall& call) {
  const Rows rows = softmax_rows(call);
  if (!rows.suit_kernels()) return false;
  try_to_overwrite_first(call);
  run_kernel(cpu::kSoftmaxBackward, {rows.whole(call.tensor(0)), rows.whole(call.tensor(1))},
             rows.whole(call.result(0)), {kLogarithm ? 1 : 0}, &call);
  return true;
}

bool sum(const OwnCall& call) {
  const c10::IValue* const given = call.find("dim");
  if (given == nullptr || !given->isIntList()) return false;
  const Tensor& x = call.tensor(0);
  const Dims axes = given->toIntVector();
  if (axes.empty() || std::ssize(axes) >= x.dim() || axes != range(0, std::ssize(axes)))
    return false;
  const int64_t columns = c10::multiply_integers(x.sizes().slice(axes.size()));
  const Rows rows(call, columns);
  if (!rows.suit_kernels() || !cpu::suits_column_sums(x.numel() / columns, columns)) return false;
  run_kernel(cpu::kColumnSums, rows.whole(x), rows.row(call.result(0)), {}, &call);
  return true;
}

// With `kBackward`, the output's gradient comes first.
template <bool kBackward>
bool gelu(const OwnCall& call) {
  const ir::Evaluation& evaluation = call.evaluation;
  const auto lies_like_result = [&](const ir::Geometry& operand) {
    return operand.lies_like(evaluation.result_geometries[0]);
  };
  // A number on the host is no operand.
  if (evaluation.operands.size() != (kBackward ? 2 : 1) || !suits_float32_kernels(call) ||
      !std::ranges::all_of(evaluation.operand_geometries, lies_like_result)) {
    return false;
  }
  const std::array count = {call.tensor(0).numel()};
  const auto flat = [&](const Tensor& x) { return cpu::Array{x.data_ptr(), DType::kF32, count}; };
  c10::SmallVector<cpu::Array, 2> operands = {flat(call.tensor(0))};
  if (kBackward) operands.push_back(flat(call.tensor(1)));
  run_kernel(kBackward ? cpu::kGeluBackward : cpu::kGelu, operands, flat(call.result(0)),
             {call.find("approximate")->toStringView() == "tanh" ? 1 : 0}, &call);
  return true;
}

// ATen's is as quick, unless the result is large and is made of long pieces.
bool concatenate(const OwnCall& call) {
  constexpr int64_t kSmallestResult = int64_t{1} << 20;
  constexpr int64_t kShortestPiece = 1024;
  constexpr size_t kMostParts = 16;
  const ir::Evaluation& evaluation = call.evaluation;
  const ir::Geometry& result = evaluation.result_geometries[0];
  if (!evaluation.target.cpu_kernels || call.op.schema().is_mutable() ||
      result.extent < kSmallestResult || !is_contiguous(result))
    return false;
  const int64_t axis = c10::maybe_wrap_dim(call.arguments[1].toInt(), std::ssize(result.sizes));
  const int64_t rows = product(pick(result.sizes, range(0, axis)));
  std::vector<Tensor> parts = call.arguments[0].toTensorVector();
  const at::ScalarType dtype = tensor::to_scalar_type(result.dtype);
  const auto is_plain = [&](const Tensor& x) {
    return x.is_contiguous() && x.scalar_type() == dtype && !x.is_conj() && !x.is_neg() &&
           x.numel() * x.element_size() >= rows * kShortestPiece;
  };
  if (parts.size() > kMostParts || !std::ranges::all_of(parts, is_plain)) return false;
  for (Tensor& part : parts) part = part.view({rows, -1});
  run_on_tensors(cpu::kConcatenate, parts, call.result(0).view({rows, -1}), {}, &call);
  return true;
}

// ATen's makes its result in fresh pages, which for a vocabulary takes far longer than the sums.
bool embedding_backward(const OwnCall& call) {
  const Tensor& grad = call.tensor(0);
  if (grad.scalar_type() != at::kFloat || call.find("scale_grad_by_freq")->toBool() ||
      call.op.schema().is_mutable() || !allows_kernels(call)) {
    return false;
  }
  const Tensor indices = call.tensor(1).to(at::kLong).flatten();
  const Tensor targets = indices.masked_fill(indices == call.find("padding_idx")->toInt(), -1);
  const Tensor sums = call.result(0).zero_();
  run_on_tensors(cpu::kAddRows,
                 {sums, grad.contiguous().view({targets.numel(), -1}), targets.contiguous(),
                  at::arange(targets.numel())},
                 sums, {});
  return true;
}

bool sort(const OwnCall& call) {
  constexpr int64_t kShortestRow = 256;
  const Tensor& self = call.tensor(0);
  const int64_t axis = call.find("dim")->toInt();
  if (self.scalar_type() != at::kFloat || self.dim() == 0 || self.size(axis) < kShortestRow ||
      self.size(axis) > INT32_MAX || !allows_kernels(call)) {
    return false;
  }
  const KernelResult values(call.result(0).movedim(axis, -1), at::kFloat);
  const KernelResult positions(call.result(1).movedim(axis, -1), at::kLong);
  const auto rows = [&](const Tensor& x) { return x.view({-1, self.size(axis)}); };
  run_on_tensors(cpu::kSort, rows(self.movedim(axis, -1).contiguous()),
                 {rows(values.written), rows(positions.written)},
                 {call.find("descending")->toBool() ? 1 : 0});
  values.finish();
  positions.finish();
  return true;
}

}  // namespace

void add_other_tuned_kernels(OwnKernels& kernels) {
  kernels["aten::native_layer_norm"] = layer_norm;
  kernels["aten::native_layer_norm_backward"] = layer_norm_backward;
  kernels["aten::_softmax"] = softmax<false>;
  kernels["aten::_log_softmax"] = softmax<true>;
  kernels["aten::_softmax_backward_data"] = softmax_backward<false>;
  kernels["aten::_log_softmax_backward_data"] = softmax_backward<true>;
  kernels["aten::sum"] = sum;
  kernels["aten::gelu"] = gelu<false>;
  kernels["aten::gelu_backward"] = gelu<true>;
  kernels["aten::cat"] = concatenate;
  kernels["aten::embedding_dense_backward"] = embedding_backward;
  kernels["aten::sort"] = sort;
}

}  // namespace torch_pjrt::interpret
