// Running a boxed op on stand-ins for its xla arguments: to learn its results' geometry, or as
// the fallback.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <vector>

namespace torch_pjrt::dispatch {

// Some of them may be None. TorchScript gives such a list a type of its own.
bool is_list_of_tensors(const c10::IValue& value);
// Applies `change` to each defined tensor in `value`, which may be a list.
c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> change);

bool is_written(const c10::Argument& argument);
bool takes_generator(const c10::Argument& argument);

// While it lives, this thread's ops run below autograd, autocast and every mode.
class PlainDispatch {
  c10::impl::ForceDispatchKeyGuard guard_{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

class CpuRun {
 public:
  using StandIn = c10::function_ref<at::Tensor(const at::Tensor&, const c10::Argument&)>;
  struct Pair {
    at::Tensor original;
    at::Tensor stand_in;
    const c10::Argument* argument;
  };

  // Runs the op under PlainDispatch. `generator` replaces any it was given.
  CpuRun(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, StandIn stand_in,
         const std::optional<at::Generator>& generator);

  // Every xla tensor among the arguments, in order.
  const std::vector<Pair>& pairs() const { return pairs_; }
  const torch::jit::Stack& returns() const { return stack_; }
  // The position in pairs() of the argument that `returned` is, if the op wrote and returned it.
  std::optional<size_t> position_of(const at::Tensor& returned) const;

 private:
  std::vector<Pair> pairs_;
  torch::jit::Stack stack_;
};

// Whether a tensor that the op writes partly overlaps another. Some ops refuse that and others do
// not, so the CPU's kernel is left to judge, on stand-ins that overlap in the same way.
bool has_partial_overlap(const at::Tensor& written, const at::Tensor& other);

class AliasedStandIns {
 public:
  // `copy` gives the host's bytes for an xla tensor that spans a whole storage.
  explicit AliasedStandIns(at::Tensor (*copy)(const at::Tensor&)) : copy_(copy) {}
  at::Tensor operator()(const at::Tensor& tensor, const c10::Argument& argument);

 private:
  at::Tensor (*copy_)(const at::Tensor&);
  std::map<const c10::StorageImpl*, at::Tensor> copies_;
  // A tensor that is passed twice has one stand-in, so that resizing it shows in both places.
  std::map<const c10::TensorImpl*, at::Tensor> views_;
};

// Throws unless `tensor`, which is not on the xla device, may be mixed with tensors that are.
void check_host_operand(const c10::OperatorHandle& op, const c10::Argument& argument,
                        const at::Tensor& tensor);

}  // namespace torch_pjrt::dispatch
