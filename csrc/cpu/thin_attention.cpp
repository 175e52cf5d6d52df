// Attention of a few queries, as in decoding, on arrays of [batch, head, position, feature]. It
// reads the keys and values once, in their own type. The configuration and the mask are
// attention.cpp's.
#include <vector>

#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/matvec.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

Matrix head_of(const Array& heads, int64_t index) {
  return Matrix::of(heads, heads.dims[3]).from(index * heads.dims[2], 0);
}

void multiply_in_bands(Matrix vector, Matrix matrix, int64_t depth, int64_t columns,
                       float* result) {
  for (int64_t j = 0; j < columns; j += kMostMatvecColumns) {
    multiply_vector(vector, matrix.from(0, j), depth, std::min(kMostMatvecColumns, columns - j),
                    result + j);
  }
}

// Turns products into weights that add up to one, or are all zero if every key is masked. Returns
// the logarithm of their sum before that.
TORCH_PJRT_WIDELY_VECTORIZED float weigh(float* scores, int64_t count, float scale,
                                         const float* mask) {
  for (int64_t i = 0; i < count; ++i) scores[i] *= scale;
  for (int64_t i = 0; mask != nullptr && i < count; ++i) scores[i] += mask[i];
  float largest = -HUGE_VALF;
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < count; ++i) largest = scores[i] > largest ? scores[i] : largest;
  const float shift = largest == -HUGE_VALF ? 0 : largest;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) scores[i] = exponential(scores[i] - shift);
  const auto sum = static_cast<float>(sum_over(count, [&](int64_t i) { return scores[i]; }));
  const float total = sum == 0 ? 1 : sum;
  for (int64_t i = 0; i < count; ++i) scores[i] /= total;
  return shift + std::log(total);
}

// (query, key, value) -> (output, the logarithms of the sums as [batch, head, position])
void thin_attention(const KernelCall& call) {
  const std::span<const int64_t> dims = call.operand(0).dims;
  const int64_t keys = call.operand(1).dims[2];
  const int64_t sharing = dims[1] / call.operand(1).dims[1];
  const int64_t features = call.operand(2).dims[3];
  const auto scale = static_cast<float>(std::bit_cast<double>(call.config[0]));
  const auto mask_row = [&](int64_t head, int64_t query) -> const float* {
    if (call.config[2] == 0) return nullptr;
    const Array& mask = call.operand(3);
    const int64_t matrix = head / dims[1] % mask.dims[0] * mask.dims[1] + head % mask.dims[1];
    return floats(mask) + (matrix * mask.dims[2] + query % mask.dims[2]) * keys;
  };
  for_each_range(call, dims[0] * dims[1], 2 * dims[2] * keys * dims[3], [&](Range heads) {
    std::vector<float> scores(keys + features);
    float* const mixed = &scores[keys];
    for (int64_t row = heads.start * dims[2]; row < heads.end() * dims[2]; ++row) {
      const int64_t head = row / dims[2];
      const int64_t query = row % dims[2];
      const int64_t seen = call.config[1] != 0 ? std::min(query + 1, keys) : keys;
      multiply_in_bands(head_of(call.operand(0), head).from(query, 0),
                        head_of(call.operand(1), head / sharing).transposed(), dims[3], seen,
                        scores.data());
      floats(call.result(1))[row] = weigh(scores.data(), seen, scale, mask_row(head, query));
      multiply_in_bands({scores.data(), DType::kF32, seen, 1},
                        head_of(call.operand(2), head / sharing), seen, features, mixed);
      store_block({mixed, features, 1}, 1, features, nullptr, call.result(0), row * features,
                  features);
    }
  });
}

}  // namespace

const Kernel kThinAttention{"torch_pjrt.thin_attention",
                            {any(4), any(4), any(4), {DType::kF32, 4, true}},
                            {any(4), f32(3)},
                            thin_attention};

}  // namespace torch_pjrt::cpu
