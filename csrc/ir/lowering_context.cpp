#include "ir/lowering_context.h"

#include <utility>

#include "hlo/arrays.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::ir {

void LoweringContext::raise_later(hlo::Op failed, std::exception_ptr error) {
  errors.push_back(std::move(error));
  if (!error_word) error_word = builder.integer(0, DType::kI32);
  const hlo::Op any = reduce_max(failed, range(0, failed.rank()));
  error_word =
      select(any & eq(error_word, 0), builder.integer(std::ssize(errors), DType::kI32), error_word);
}

}  // namespace torch_pjrt::ir
