// What a primitive is given to compute its results at once, in the host's memory.
#pragma once

#include <functional>
#include <span>

#include "hlo/target.h"
#include "ir/geometry.h"
#include "ir/scalar.h"
#include "pjrt/buffer.h"

namespace torch_pjrt::ir {

struct Evaluation {
  struct Operand {
    // Its first element. The primitive's geometry says where the others are.
    std::byte* data;
    // Its buffer, if it fills that, and nothing will read it again.
    pjrt::Buffer* spare;
  };

  // Memory for a result, in its stored order. It is uninitialized, unless it has been reused.
  std::byte* allocate(size_t result);
  // Gives a result the operand's memory, if it has none, and that is spare and lies alike. From
  // then on the primitive cannot decline.
  bool try_reuse(size_t result, size_t operand);
  // Memory for a result that starts as the operand: its own if possible, else a copy.
  std::byte* overwrite(size_t result, size_t operand);

  std::span<const Geometry> operand_geometries;
  std::span<const Geometry> result_geometries;
  std::span<const Operand> operands;
  // With their values, and without the operands' offsets.
  std::span<const Scalar> scalars;
  // One that is already there is a donated buffer, which the result should use.
  std::span<pjrt::Buffer> results;
  // It says which kernels may be used.
  const hlo::Target& target;
  // Whether an earlier op has met bad data. Kernels that trust their indices must not run then.
  bool is_after_bad_data = false;
  bool has_reused = false;
  // An async primitive sets these. The first runs just before a result is first used, or at the
  // end.
  std::function<void()> finish;
  // Waits a moment at most, and says whether `finish` would now return at once.
  std::function<bool()> finishes_soon;
  // Whether the operands must stay as they are until then.
  bool reads_until_finish = false;
};

// Copies an array of these sizes between two layouts. Strides count elements.
void copy_strided(std::byte* to, const Dims& to_strides, const std::byte* from,
                  const Dims& from_strides, const Dims& sizes, int64_t element_size);

}  // namespace torch_pjrt::ir
