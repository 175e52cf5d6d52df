// Batched float32 matmul.
#include <array>
#include <memory>

#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace torch_pjrt::cpu {
namespace {

// So much of the right operand is packed at once. It stays in the second-level cache.
constexpr int64_t kLayerDepth = 256;
constexpr int64_t kPanelsAtOnce = 4;

// One region of one product. The sums build up in the result itself.
class RegionMatmul {
 public:
  RegionMatmul(Strided left, Strided right, float* result, int64_t result_row, Range rows,
               Range columns)
      : left_(left),
        right_(right),
        result_(result),
        result_row_(result_row),
        rows_(rows),
        columns_(columns) {}

  void compute(int64_t depth) {
    const int64_t layers = parts_in(depth, kLayerDepth);
    const int64_t blocks = parts_in(rows_.size, kBlockRows);
    const auto layer_at = [&](int64_t index) { return Range::part(index, layers, depth, 8); };
    for (int64_t layer = 0; layer < layers; ++layer) {
      const Range inner = layer_at(layer);
      const Range next = layer_at(layer + 1);
      pack_right(inner);
      for (int64_t block = 0; block < blocks; ++block) {
        scratch_.prefetches.clear();
        const Range later_rows = block_at((block + 1) % blocks);
        const Range later = block + 1 < blocks ? inner : next;
        scratch_.prefetches.add(left_.from(later_rows.start, later.start), later_rows.size,
                                later.size);
        prefetch_right(next, block, blocks);
        multiply_rows(block_at(block), inner);
      }
    }
  }

 private:
  struct alignas(64) Scratch {
    std::array<float, kBlockRows * kLayerDepth> left;
    std::array<std::array<float, kLayerDepth * kPanel>, kPanelsAtOnce> right;
    std::array<float, kBlockRows * kPanel> edge;
    PrefetchList prefetches;
  };

  static Scratch& own_scratch() {
    thread_local const auto scratch = std::make_unique<Scratch>();
    return *scratch;
  }

  Range block_at(int64_t index) const {
    const int64_t start = rows_.start + index * kBlockRows;
    return {start, std::min(kBlockRows, rows_.end() - start)};
  }
  int64_t panels() const { return parts_in(columns_.size, kPanel); }
  Range panel_at(int64_t index) const {
    const int64_t start = columns_.start + index * kPanel;
    return {start, std::min(kPanel, columns_.end() - start)};
  }

  // Either way, the operand is read in the order in which it lies.
  void pack_right(Range inner) const {
    const int64_t at_once = right_.column == 1 ? 8 : inner.size;
    for (int64_t k = 0; k < inner.size; k += at_once) {
      for (int64_t i = 0; i < panels(); ++i) {
        copy_block(right_.from(inner.start + k, panel_at(i).start),
                   std::min(at_once, inner.size - k), panel_at(i).size,
                   &scratch_.right[i][k * kPanel], kPanel);
      }
    }
  }

  void prefetch_right(Range inner, int64_t part, int64_t parts) const {
    const Strided first = right_.from(inner.start, columns_.start);
    if (right_.column == 1) {
      const Range share = Range::part(part, parts, inner.size);
      scratch_.prefetches.add(first.from(share.start, 0), share.size, columns_.size);
    } else {
      const Range share = Range::part(part, parts, columns_.size);
      scratch_.prefetches.add(first.from(0, share.start), inner.size, share.size);
    }
  }

  void multiply_rows(Range rows, Range inner) const {
    const Strided left = block_of(left_, rows, inner, scratch_.left.data());
    const bool is_first = inner.start == 0;
    for (int64_t i = 0; i < panels(); ++i) {
      const Range columns = panel_at(i);
      float* const out = result_ + rows.start * result_row_ + columns.start;
      Block block{
          left,        scratch_.right[i].data(), out, rows.size, columns.size, inner.size, is_first,
          result_row_, &scratch_.prefetches};
      if (columns.size == kPanel) {
        multiply_block(block);
        continue;
      }
      block.sums = scratch_.edge.data();
      block.sums_row = kPanel;
      if (!is_first) copy_block({out, result_row_, 1}, rows.size, columns.size, block.sums, kPanel);
      multiply_block(block);
      copy_block({block.sums, kPanel, 1}, rows.size, columns.size, out, result_row_);
    }
  }

  Strided left_;
  Strided right_;
  float* result_;
  int64_t result_row_;
  Range rows_;
  Range columns_;
  Scratch& scratch_ = own_scratch();
};

Strided matrix_at(const Array& batch, int64_t index, bool transposed) {
  const Strided matrix{
      static_cast<const float*>(batch.data) + index * batch.dims[1] * batch.dims[2], batch.dims[2],
      1};
  return transposed ? matrix.transposed() : matrix;
}

// (left, right) -> product, each [batch, row, column]. The configuration says which are transposed.
void matmul(const KernelCall& call) {
  const Array result = call.result(0);
  const int64_t width = result.dims[2];
  const int64_t depth = call.operand(0).dims[call.config[0] != 0 ? 1 : 2];
  for_each_region(call, result.dims[0], result.dims[1], width, depth, kPanelsAtOnce,
                  [&](int64_t index, Range rows, Range columns) {
                    const Strided left = matrix_at(call.operand(0), index, call.config[0] != 0);
                    const Strided right = matrix_at(call.operand(1), index, call.config[1] != 0);
                    float* const out =
                        static_cast<float*>(result.data) + index * result.dims[1] * width;
                    RegionMatmul(left, right, out, width, rows, columns).compute(depth);
                  });
}

}  // namespace

const Kernel kMatmul{"torch_pjrt.matmul", {f32(3), f32(3)}, {f32(3)}, matmul};

}  // namespace torch_pjrt::cpu
