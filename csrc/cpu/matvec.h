// The product of a vector and a matrix, which is bound by how fast the matrix can be read.
#pragma once

#include "cpu/packing.h"

namespace torch_pjrt::cpu {

constexpr int64_t kMostMatvecColumns = 1024;

// `vector` is one row, and `matrix` is [depth, columns]. Blocks of terms are added in float32 and
// the blocks in float64, so that the error does not grow with the depth.
void multiply_vector(Matrix vector, Matrix matrix, int64_t depth, int64_t columns, float* result);

}  // namespace torch_pjrt::cpu
