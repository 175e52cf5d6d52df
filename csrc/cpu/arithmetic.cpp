#include "cpu/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/elements.h"
#include "cpu/loops.h"
#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

// Gives a tile of the operand as dense floats, which may be in `buffer`.
const float* load_tile(Matrix tile, int64_t rows, int64_t columns, float* buffer) {
  if (tile.column == 1) {
    if (tile.dtype == DType::kF32 && (rows == 1 || tile.row == columns))
      return tile.as_floats().data;
    widen_block(tile, rows, columns, buffer, columns);
    return buffer;
  }
  with_elements(tile.data, tile.dtype, [&](const auto* data) {
    with_widest_vectors([&]<int> {
      for (int64_t i = 0; i < rows; ++i)
        std::fill_n(buffer + i * columns, columns, widen(data[i * tile.row]));
    });
  });
  return buffer;
}

// One number in the place of an array.
struct Repeated {
  float operator[](int64_t /*index*/) const { return number; }
  float number;
};

template <typename Second>
void compute_tile(Arithmetic op, const float* a, Second b, int64_t count, float* to) {
  with_widest_vectors([=]<int> {
    const auto each = [&](const auto& value) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] = value(i);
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
}

}  // namespace

void apply_arithmetic(Arithmetic op, std::span<const Matrix> operands, int64_t rows,
                      int64_t columns, const Array& result, const ThreadPool& threads) {
  Repeated second{};
  if (operands.size() == 2) {
    with_elements(operands[1].data, operands[1].dtype,
                  [&](const auto* data) { second.number = widen(*data); });
  }
  const auto compute_tiles = [&](Range tiles) {
    alignas(64) std::array<std::array<float, kTileElements>, 2> buffers;
    for (int64_t tile = tiles.start; tile < tiles.end(); ++tile) {
      const int64_t start = tile * kTileElements;
      const int64_t width = std::min(kTileElements, columns - start);
      const auto load = [&](size_t i) {
        return load_tile(operands[i].from(0, start), rows, width, buffers[i].data());
      };
      const float* const first = load(0);
      const int64_t count = rows * width;
      float* const to = result.dtype == DType::kF32 ? floats(result) + start : buffers[0].data();
      if (operands.size() == 2 && (operands[1].row != 0 || operands[1].column != 0)) {
        compute_tile(op, first, load(1), count, to);
      } else {
        compute_tile(op, first, second, count, to);
      }
      store_block({op == Arithmetic::kConvert ? first : to, count, 1}, 1, count, nullptr, result,
                  start, count);
    }
  };
  if (columns <= kTileElements) return compute_tiles({0, 1});
  // The shares are ATen's, so that each core finds in its cache what it wrote in the op before.
  const int64_t shares = std::min(parts_in(columns, 8 * kTileElements), threads.size());
  threads.run(shares, [&](int64_t share) {
    compute_tiles(Range::part(share, shares, parts_in(columns, kTileElements)));
  });
}

}  // namespace torch_pjrt::cpu
