// Takes a boxed call apart into its signature, its xla tensors and its dynamic scalars. Every call
// does this, so it allocates nothing and touches no string.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include "base/cache_key.h"
#include "ir/scalar.h"
#include "ops/table.h"

namespace torch_pjrt::dispatch {

// How an argument of a schema is treated, beyond what its value says.
enum class Role : uint8_t {
  kStatic,   // A number here is part of the signature.
  kDynamic,  // A number here is a scalar of the node, so it may change between calls.
  kIndices,  // Tensors here may be on the host whatever their size.
  kGenerator,
};

std::vector<Role> roles_of(const c10::FunctionSchema& schema, const ops::Traits& traits);

// Points into the stack that it was made from.
class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, const std::vector<Role>& roles,
            c10::ArrayRef<c10::IValue> values, CacheKey& signature);

  const CacheKey& signature() const { return signature_; }

  c10::SmallVector<const at::Tensor*, 8> tensors;
  c10::SmallVector<ir::Scalar, 4> scalars;
  hlo::Precision precision = hlo::Precision::kHighest;
  const c10::IValue* generator = nullptr;

 private:
  void add(const c10::IValue& value, size_t position);
  void add_tensor(const at::Tensor& tensor, size_t position);
  void add_scalar(const at::Scalar& number);

  const c10::OperatorHandle& op_;
  const std::vector<Role>& roles_;
  CacheKey& signature_;
};

ir::Scalar dynamic_scalar(const at::Scalar& real);

// The same call as a lowering sees it, with operands numbered as above, and no results yet.
ops::Signature describe(const c10::OperatorHandle& op, const std::vector<Role>& roles,
                        c10::ArrayRef<c10::IValue> values);

// While it lives, the ops on this thread are the steps of one _foreach op. Their scalars tend to be
// an optimizer's: equal for all tensors, and different on each step.
class ForeachScope {
 public:
  ForeachScope();
  ForeachScope(const ForeachScope&) = delete;
  ForeachScope& operator=(const ForeachScope&) = delete;
  ~ForeachScope();

 private:
  uint32_t outer_;
};

}  // namespace torch_pjrt::dispatch
