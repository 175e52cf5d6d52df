#pragma once

#include <cstddef>
#include <span>

#include "transport/collective.h"

namespace torch_pjrt::transport {

bool can_reduce(Reduction reduction, DType dtype);

// Folds `sources` in order, so that every rank gets the same bits. Half types are accumulated in
// float32 and rounded once. `out` may be one of the sources.
void reduce(Reduction reduction, DType dtype, std::span<const std::byte* const> sources,
            std::span<std::byte> out);

// A reduction over several hosts. Partial results are kept wide enough for the whole to be rounded,
// or divided, only once.
class Reducer {
 public:
  Reducer(Reduction reduction, DType dtype, int64_t ranks);

  Reduction partial_reduction() const { return partial_reduction_; }
  DType partial_dtype() const { return partial_dtype_; }
  void widen(const std::byte* input, int64_t count, std::byte* partial) const;
  // `spare` has room for one partial result. It and `out` may be among the partial results.
  void finish(std::span<const std::byte* const> partials, int64_t count, std::byte* spare,
              std::byte* out) const;

 private:
  DType dtype_;
  Reduction partial_reduction_;
  DType partial_dtype_;
  int64_t divisor_ = 1;
};

}  // namespace torch_pjrt::transport
