// Batched matmul of float32, half types, or either with int8 weights. Sums are float32.
#include <array>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/matvec.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

// The arguments of a call, perhaps as the transposed product of the transposed operands.
class Product {
 public:
  explicit Product(const KernelCall& call)
      : batch(call.result(0).dims[0]),
        rows(call.result(0).dims[1]),
        columns(call.result(0).dims[2]),
        depth(call.operand(0).dims[call.config[0] != 0 ? 1 : 2]),
        call_(call) {
    if (call.operands.size() < 3) return;
    bias_.resize(parts_in(columns, kPanel) * kPanel);
    widen_block(Matrix::of(call.operand(2), columns), 1, columns, bias_.data(), columns);
  }

  void transpose() {
    is_transposed_ = true;
    std::swap(rows, columns);
  }

  Matrix left(int64_t index) const {
    return is_transposed_ ? given(1, index).transposed() : given(0, index);
  }
  Matrix right(int64_t index) const {
    return is_transposed_ ? given(0, index).transposed() : given(1, index);
  }

  // Null unless sums can build up there.
  float* result(int64_t index) const {
    if (is_transposed_ || call_.result(0).dtype != DType::kF32) return nullptr;
    return floats(call_.result(0)) + index * rows * columns;
  }

  // The bias, if there is one and it lies along the rows.
  const float* row_bias() const { return is_transposed_ || bias_.empty() ? nullptr : bias_.data(); }

  void store(int64_t index, Range i, Range j, Strided sums, bool has_bias = false) const {
    if (is_transposed_) {
      std::swap(i, j);
      sums = sums.transposed();
    }
    const int64_t width = call_.result(0).dims[2];
    store_block(sums, i.size, j.size, has_bias || bias_.empty() ? nullptr : &bias_[j.start],
                call_.result(0), index * rows * columns + i.start * width + j.start, width);
  }

  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;

 private:
  Matrix given(size_t operand, int64_t index) const {
    const Array& array = call_.operand(operand);
    const Matrix matrix =
        Matrix::of(array, array.dims[2]).from(index % array.dims[0] * array.dims[1], 0);
    return call_.config[operand] != 0 ? matrix.transposed() : matrix;
  }

  const KernelCall& call_;
  std::vector<float> bias_;
  bool is_transposed_ = false;
};

void multiply_wide(const KernelCall& call, const Product& p) {
  const bool in_pairs = call.operand(0).dtype == DType::kBF16 &&
                        call.operand(1).dtype == DType::kBF16 && has_bfloat16_pairs();
  const auto multiply_region = [&](int64_t index, Range rows, Range columns) {
    const Matrix left = p.left(index);
    const Matrix right = p.right(index);
    const auto block = [&](Range i, Range k, float* to) {
      return block_of(left, i, k, to, in_pairs);
    };
    const auto pack = [&](Range k, Range j, float* to) { pack_panels(right, k, j, to, in_pairs); };
    const auto store = [&](Range i, Range j, Strided sums) {
      p.store(index, i, j, sums, p.row_bias() != nullptr);
    };
    multiply({std::cref(block), std::cref(pack), std::cref(store), kMostPanels, in_pairs,
              p.result(index), p.columns, std::pair(left, right), p.row_bias()},
             rows, columns, p.depth);
  };
  // A thread that is alone takes all the strips at once, and fetches each during the one before.
  const int64_t widest = call.threads.size() == 1 ? p.columns : kMostPanels;
  for_each_region(call, p.batch, p.rows, p.columns, p.depth, widest, multiply_region);
}

// Each of a few rows by itself. A band of the right operand stays in the cache between them.
void multiply_thin(const KernelCall& call, const Product& p) {
  constexpr int64_t kCachedElements = int64_t{1} << 16;
  const int64_t threads = threads_for(call, p.batch * p.depth * p.columns * kElementCost);
  const bool is_cached = p.rows > 1 && p.right(0).row == 1;
  const int64_t most = std::clamp<int64_t>(is_cached ? kCachedElements / p.depth : INT64_MAX, 16,
                                           kMostMatvecColumns);
  const int64_t bands = parts_in(parts_in(p.columns, most), threads) * threads;
  for_each_task(call, threads, p.batch * bands, [&](int64_t task) {
    const int64_t index = task / bands;
    const Range band = Range::part(task % bands, bands, p.columns, 16);
    alignas(64) std::array<float, kMostMatvecColumns> sums;
    for (int64_t i = 0; i < p.rows && band.size > 0; ++i) {
      multiply_vector(p.left(index).from(i, 0), p.right(index).from(0, band.start), p.depth,
                      band.size, sums.data());
      p.store(index, {i, 1}, band, {sums.data(), 1, 1});
    }
  });
}

// (left, right, a bias for each column) -> product, each [batch, row, column]. The configuration
// says which are transposed. A batch of one serves for all.
void matmul(const KernelCall& call) {
  Product p(call);
  if (std::min(p.rows, p.columns) < kSmallestWideSide) {
    if (p.columns < p.rows) p.transpose();
    return multiply_thin(call, p);
  }
  // The left operand is read where it lies. For few rows, that is better spent on the weights.
  const bool may_swap =
      p.right(0).row == 1 || (p.rows >= kPanel && is_read_in_place(p.right(0).transposed()));
  if (may_swap && p.rows * (2 * p.depth + p.columns) < p.depth * p.columns) p.transpose();
  multiply_wide(call, p);
}

}  // namespace

const Kernel kMatmul{"torch_pjrt.matmul", {any(3), any(3), {{}, 1, true}}, {any(3)}, matmul};

}  // namespace torch_pjrt::cpu
