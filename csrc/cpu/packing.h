// Copying blocks of matrices into the layouts and types that the kernels compute in, and back.
// One of a matrix's two strides must be one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernel.h"

namespace torch_pjrt::cpu {

// The right operand and the result of a product pass through panels of this many columns.
constexpr int64_t kPanel = 64;
// The left operand passes through blocks of this many rows.
constexpr int64_t kBlockRows = 48;

struct Strided {
  const float* data;
  int64_t row;
  int64_t column;

  Strided from(int64_t first_row, int64_t first_column) const {
    return {data + first_row * row + first_column * column, row, column};
  }
  Strided transposed() const { return {data, column, row}; }
};

// The same of any type in cpu/elements.h.
struct Matrix {
  // An array as rows of this length.
  static Matrix of(const Array& array, int64_t row) { return {array.data, array.dtype, row, 1}; }

  Matrix from(int64_t first_row, int64_t first_column) const {
    const int64_t offset = (first_row * row + first_column * column) * element_size();
    return {static_cast<const std::byte*>(data) + offset, dtype, row, column};
  }
  Matrix transposed() const { return {data, dtype, column, row}; }
  Strided as_floats() const { return {static_cast<const float*>(data), row, column}; }
  int64_t element_size() const { return dtype == DType::kF32 ? 4 : (is_half(dtype) ? 2 : 1); }

  const void* data;
  DType dtype;
  int64_t row;
  int64_t column;
};

// It keeps every bit.
void copy_block(Strided from, int64_t rows, int64_t columns, float* to, int64_t to_row);
void widen_block(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_row);
// For bfloat16: each two rows become one, of pairs in the place of floats. An odd row gets zeros.
void pair_rows(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_row);

// Writes sums, plus the row `bias` if there is one, into a float32 or bfloat16 array from its
// element `start` on. The sums may be in that place already.
void store_block(Strided sums, int64_t rows, int64_t columns, const float* bias, const Array& to,
                 int64_t start, int64_t to_row);

}  // namespace torch_pjrt::cpu
