#include "ir/lowering_context.h"

#include <utility>

#include "hlo/arrays.h"
#include "hlo/elementwise.h"
#include "hlo/partitioning.h"

namespace torch_pjrt::ir {

void LoweringContext::raise_later(hlo::Op failed, std::exception_ptr error) {
  errors.push_back(std::move(error));
  if (!error_word) error_word = builder.integer(0, DType::kI32);
  hlo::Op any = reduce_max(failed, range(0, failed.rank()));
  const bool is_manual = builder.is_in_manual_region;
  if (is_manual) any = from_shard(flatten(any), Sharding({range(0, builder.target.partitions)}));
  builder.is_in_manual_region = false;
  if (is_manual) any = reduce_max(any, {0});
  error_word =
      select(any & eq(error_word, 0), builder.integer(std::ssize(errors), DType::kI32), error_word);
  builder.is_in_manual_region = is_manual;
}

}  // namespace torch_pjrt::ir
