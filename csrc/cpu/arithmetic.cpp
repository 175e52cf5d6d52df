#include "cpu/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/elements.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

void load_operand(Matrix operand, int64_t rows, int64_t columns, float* to) {
  if (operand.column == 1) return widen_block(operand, rows, columns, to, columns);
  with_elements(operand.data, operand.dtype, [&](const auto* data) {
    for (int64_t i = 0; i < rows; ++i)
      std::fill_n(to + i * columns, columns, widen(data[i * operand.row]));
  });
}

}  // namespace

void apply_arithmetic(Arithmetic op, std::span<const Matrix> operands, int64_t rows,
                      int64_t columns, const Array& result) {
  alignas(64) std::array<std::array<float, kMostArithmeticElements>, 2> buffers;
  for (size_t i = 0; i < operands.size(); ++i)
    load_operand(operands[i], rows, columns, buffers[i].data());
  const int64_t count = rows * columns;
  with_widest_vectors([op, count, a = buffers[0].data(), b = buffers[1].data()]<int> {
    const auto each = [&](const auto& value) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) a[i] = value(i);
    };
    using enum Arithmetic;
    if (op == kAdd) each([&](int64_t i) { return a[i] + b[i]; });
    if (op == kSubtract) each([&](int64_t i) { return a[i] - b[i]; });
    if (op == kMultiply) each([&](int64_t i) { return a[i] * b[i]; });
    if (op == kDivide) each([&](int64_t i) { return a[i] / b[i]; });
    if (op == kNegate) each([&](int64_t i) { return -a[i]; });
    if (op == kSquare) each([&](int64_t i) { return a[i] * a[i]; });
    if (op == kInverseRoot) each([&](int64_t i) { return 1 / std::sqrt(a[i]); });
  });
  store_block({buffers[0].data(), count, 1}, 1, count, nullptr, result, 0, count);
}

}  // namespace torch_pjrt::cpu
