#include "interpret/bound_op.h"

#include <ATen/ATen.h>
#include <ATen/ScalarOps.h>
#include <sys/mman.h>

#include <bit>

#include "interpret/tensors.h"
#include "tensor/tensor.h"

namespace torch_pjrt::interpret {
namespace {

at::Scalar number_at(const ir::Evaluation& call, const BoundOp::Hole& hole) {
  const int64_t bits = call.scalars[hole.index].bits;
  if (c10::isComplexType(hole.dtype)) {
    return c10::complex(std::bit_cast<double>(bits),
                        std::bit_cast<double>(call.scalars[hole.index + 1].bits));
  }
  if (c10::isFloatingType(hole.dtype)) return std::bit_cast<double>(bits);
  if (hole.dtype == at::kUInt64) return static_cast<uint64_t>(bits);
  return hole.dtype == at::kBool ? at::Scalar(bits != 0) : at::Scalar(bits);
}

// For an argument of which the lowering needs only the shape, or a result that it does not give.
at::Tensor unread_zeros(const ir::Geometry& view, bool is_written) {
  constexpr int64_t kSmallestMapped = int64_t{256} << 10;
  const int64_t bytes = std::max({view.extent, view.stored.bytes(), int64_t{1}});
  const at::TensorOptions options = at::dtype(tensor::to_scalar_type(view.dtype)).device(at::kCPU);
  if (is_written || bytes < kSmallestMapped) {
    void* data = std::calloc(bytes, 1);
    if (data == nullptr) throw std::bad_alloc();
    return at::from_blob(data, view.sizes, view.strides, &std::free, options);
  }
  // Pages that nothing touches cost nothing, whereas calloc clears a block that it has used before.
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return at::from_blob(
      data, view.sizes, view.strides, [bytes](void* start) { munmap(start, bytes); }, options);
}

bool lies_within(const at::Tensor& indices, int64_t size) {
  if (indices.scalar_type() == at::kBool || indices.numel() == 0) return true;
  const auto [least, most] = at::aminmax(indices);
  return least.item<int64_t>() >= 0 && most.item<int64_t>() < size;
}

// One evaluation of a bound op.
class OpRun {
 public:
  OpRun(const BoundOp& bound, ir::Evaluation& call) : bound_(bound), call_(call) {
    stack_.reserve(bound.arguments.size() + bound.returns.size());
    stack_ = bound.arguments;
  }

  bool run(bool may_use_out_form) {
    fill_holes(false);
    // A kernel that fails may have written some of its result, which must not be an operand.
    may_overwrite_ = !bound_.checks_data || has_good_indices();
    fill_holes(true);
    if (bound_.own_kernel != nullptr) {
      const auto result = [this](size_t i) { return returned(i); };
      if (bound_.own_kernel({bound_.op, stack_, result, call_, *bound_.direct_call})) return true;
    }
    if (bound_.needs_own_kernel) return false;
    if (bound_.out_form && may_use_out_form) {
      for (size_t i = 0; i < bound_.returns.size(); ++i) stack_.emplace_back(returned(i));
      bound_.out_form->callBoxed(stack_);
      return true;
    }
    bound_.op.callBoxed(stack_);
    for (size_t i = 0; i < bound_.returns.size(); ++i) {
      const std::optional<size_t> number = bound_.returns[i];
      if (!number || *number < bound_.argument_tensors) continue;
      if (const std::optional<size_t> result = bound_.tensors[*number].result)
        set_result(call_, *result, stack_[i].toTensor());
    }
    return true;
  }

 private:
  // Fills in either the tensors that the op writes, or all else.
  void fill_holes(bool written) {
    for (const BoundOp::Hole& hole : bound_.holes) {
      if (written != (hole.kind == BoundOp::Hole::kTensor && bound_.tensors[hole.index].result))
        continue;
      c10::IValue& argument = stack_[hole.argument];
      if (!hole.item) {
        argument = value_for(hole);
        continue;
      }
      if (argument.is(bound_.arguments[hole.argument])) argument = argument.toList().copy();
      argument.toList().set(*hole.item, value_for(hole));
    }
  }

  c10::IValue value_for(const BoundOp::Hole& hole) {
    if (hole.kind == BoundOp::Hole::kTensor) return argument_tensor(bound_.tensors[hole.index]);
    if (hole.kind == BoundOp::Hole::kNumber) return number_at(call_, hole);
    at::Tensor number =
        at::detail::scalar_tensor_static(number_at(call_, hole), hole.dtype, at::kCPU);
    if (hole.kind == BoundOp::Hole::kWrappedNumber)
      number.unsafeGetTensorImpl()->set_wrapped_number(true);
    return number;
  }

  at::Tensor argument_tensor(const BoundOp::Tensor& given) {
    at::Tensor made;
    if (!given.result) {
      made = given.operand ? operand_tensor(call_, *given.operand)
                           : unread_zeros(given.geometry, false);
    } else if (!given.operand) {
      made = fresh_result(*given.result);
    } else if (may_overwrite_ && call_.try_reuse(*given.result, *given.operand)) {
      made = result_tensor(call_, *given.result);
    } else {
      made = result_tensor(call_, *given.result);
      made.copy_(operand_tensor(call_, *given.operand));
    }
    if (given.is_conj) made._set_conj(true);
    if (given.is_neg) made._set_neg(true);
    if (given.result) written_.emplace_back(*given.result, made);
    return made;
  }

  // The tensor into which a returned value goes. It is undefined if the op does not give it.
  at::Tensor returned(size_t position) {
    const std::optional<size_t> number = bound_.returns[position];
    if (!number) return {};
    const BoundOp::Tensor& wanted = bound_.tensors[*number];
    if (!wanted.result) return unread_zeros(wanted.geometry, true);
    for (const auto& [result, made] : written_) {
      if (result == *wanted.result) return made;
    }
    return fresh_result(*wanted.result);
  }

  // A result that the op does not read. That of a pointwise op may replace an operand.
  at::Tensor fresh_result(size_t result) {
    for (size_t i = 0; bound_.is_pointwise && may_overwrite_ && i < call_.operands.size(); ++i) {
      if (call_.operand_geometries[i].dtype == call_.result_geometries[result].dtype)
        call_.try_reuse(result, i);
    }
    return result_tensor(call_, result);
  }

  // Whether it writes into its first argument at indices that are all in range.
  bool has_good_indices() const {
    if (stack_.size() < 3 || !stack_[0].isNone() || bound_.tensors[0].geometry.sizes.empty())
      return false;
    const Dims& sizes = bound_.tensors[0].geometry.sizes;
    if (stack_[1].isInt() && stack_[2].isTensor())
      return lies_within(stack_[2].toTensor(),
                         sizes[c10::maybe_wrap_dim(stack_[1].toInt(), std::ssize(sizes))]);
    if (!stack_[1].isOptionalTensorList()) return false;
    size_t axis = 0;
    return std::ranges::all_of(stack_[1].toListRef(), [&](const c10::IValue& index) {
      const int64_t size = sizes[axis++];
      return !index.isTensor() || !index.toTensor().defined() ||
             lies_within(index.toTensor(), size);
    });
  }

  const BoundOp& bound_;
  ir::Evaluation& call_;
  torch::jit::Stack stack_;
  c10::SmallVector<std::pair<size_t, at::Tensor>, 4> written_;
  bool may_overwrite_ = false;
};

}  // namespace

bool BoundOp::operator()(ir::Evaluation& call) const {
  if (checks_data && call.is_after_bad_data) return false;
  const auto try_run = [&](bool may_use_out_form) {
    try {
      return (loop && loop(call)) ||
             (own_kernel != nullptr && direct_call->repeat(call, is_pointwise)) ||
             OpRun(*this, call).run(may_use_out_form);
    } catch (const std::exception&) {
      // The lowering has the error that the user expects, and a result that does no harm.
      if (call.has_reused) throw;
      return false;
    }
  };
  if (out_form && !*out_form_fails && try_run(true)) return true;
  if (!try_run(false)) return false;
  if (out_form) *out_form_fails = true;
  return true;
}

}  // namespace torch_pjrt::interpret
