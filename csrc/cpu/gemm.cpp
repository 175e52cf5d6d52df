#include "cpu/gemm.h"

#include <unistd.h>

#include <array>
#include <cstring>
#include <memory>

namespace torch_pjrt::cpu {
namespace {

// The right operand is packed again for every so many rows whose sums wait in a buffer.
constexpr int64_t kMostRows = 24 * kBlockRows;

int64_t terms_in(Range depth, bool in_pairs) {
  return in_pairs ? parts_in(depth.size, 2) : depth.size;
}

// Columns that are packed at once. They stay in the second-level cache while all the rows pass.
class Strip {
 public:
  // `next_columns` are those of the strip that follows.
  Strip(const Gemm& product, Range rows, Range columns, Range next_columns, int64_t depth)
      : product_(product),
        rows_(rows),
        columns_(columns),
        next_columns_(next_columns),
        depth_(depth),
        layers_(parts_in(terms_in({0, depth}, product.in_pairs),
                         columns.size > kPanel ? kBlockDepth / 2 : kBlockDepth)),
        blocks_(parts_in(rows.size, kBlockRows)) {}

  void compute() const {
    for (int64_t layer = 0; layer < layers_; ++layer) {
      product_.pack_right(layer_at(layer), columns_, buffers_.right.data());
      const Lines right = right_after(layer);
      const int64_t fetching = blocks_to_fetch(right, layer);
      Prefetches prefetches{.includes_sums = true};
      for (int64_t block = 0; block < blocks_; ++block) {
        // What is packed next is fetched late, so that it is still in the second-level cache.
        if (block == blocks_ - fetching) prefetches.blocks[1] = right;
        prefetches.blocks[0] = left_after(layer, block);
        multiply_rows(layer, block_at(block), product_.operands ? &prefetches : nullptr);
      }
    }
  }

 private:
  struct alignas(64) Buffers {
    std::array<float, kBlockRows * kBufferRow> left;
    std::array<float, kMostPanels * kBlockDepth / 2 * kPanel> right;
    std::array<float, kMostPanels * kMostRows * kPanel> sums;
  };

  static Buffers& own_buffers() {
    thread_local const auto buffers = std::make_unique<Buffers>();
    return *buffers;
  }

  Range layer_at(int64_t index) const { return Range::part(index, layers_, depth_, 16); }
  Range block_at(int64_t index) const {
    const int64_t start = rows_.start + index * kBlockRows;
    return {start, std::min(kBlockRows, rows_.end() - start)};
  }

  Lines left_after(int64_t layer, int64_t block) const {
    if (!product_.operands) return {};
    const Range rows = block_at((block + 1) % blocks_);
    const Range inner = layer_at(block + 1 < blocks_ ? layer : (layer + 1) % layers_);
    return {product_.operands->first.from(rows.start, inner.start), rows.size, inner.size};
  }

  Lines right_after(int64_t layer) const {
    if (!product_.operands) return {};
    const Range inner = layer_at((layer + 1) % layers_);
    const Range columns = layer + 1 < layers_ ? columns_ : next_columns_;
    return {product_.operands->second.from(inner.start, columns.start), inner.size, columns.size};
  }

  // The left operand and the sums come first. The last block may be short, and is not counted on.
  int64_t blocks_to_fetch(const Lines& lines, int64_t layer) const {
    const int64_t sums = kBlockRows * parts_in(columns_.size * sizeof(float), kLineBytes);
    const int64_t terms = kBlockRows / kTileRows * parts_in(columns_.size, kPanel) *
                          terms_in(layer_at(layer), product_.in_pairs);
    const int64_t spare = terms / kTermsPerFetch - left_after(layer, 0).size() - sums;
    return std::min(blocks_, 1 + parts_in(lines.size(), std::max<int64_t>(spare, 1)));
  }

  void multiply_rows(int64_t layer, Range rows, Prefetches* prefetches) const {
    const Range inner = layer_at(layer);
    Block block{.left = product_.left(rows, inner, buffers_.left.data()),
                .rows = rows.size,
                .depth = terms_in(inner, product_.in_pairs),
                .is_first = layer == 0,
                .prefetches = prefetches,
                .in_pairs = product_.in_pairs};
    for (int64_t column = 0; column < columns_.size; column += kPanel) {
      const Range columns{columns_.start + column, std::min(kPanel, columns_.size - column)};
      block.right = buffers_.right.data() + column * block.depth;
      block.columns = columns.size;
      if (product_.bias != nullptr) block.bias = product_.bias + columns.start;
      if (product_.result != nullptr && columns.size % 16 == 0) {
        block.sums_row = product_.result_row;
        block.sums = product_.result + rows.start * block.sums_row + columns.start;
      } else {
        const int64_t waiting = column * kMostRows + (rows.start - rows_.start) * kPanel;
        block.sums_row = kPanel;
        block.sums = buffers_.sums.data() + (layers_ == 1 ? 0 : waiting);
      }
      multiply_block(block);
      if (layer == layers_ - 1) product_.store(rows, columns, {block.sums, block.sums_row, 1});
    }
  }

  const Gemm& product_;
  Range rows_;
  Range columns_;
  Range next_columns_;
  int64_t depth_;
  int64_t layers_;
  int64_t blocks_;
  Buffers& buffers_ = own_buffers();
};

}  // namespace

void multiply(const Gemm& product, Range rows, Range columns, int64_t depth) {
  const int64_t width = product.panels * kPanel;
  const auto strip_from = [&](int64_t column) {
    return Range{column, std::clamp<int64_t>(columns.end() - column, 0, width)};
  };
  const int64_t bands = parts_in(rows.size, kMostRows);
  for (int64_t band = 0; band < bands; ++band) {
    Range some = Range::part(band, bands, rows.size, kBlockRows);
    some.start += rows.start;
    for (int64_t column = columns.start; column < columns.end(); column += width)
      Strip(product, some, strip_from(column), strip_from(column + width), depth).compute();
  }
}

// Each term of a block has a line, and these can use only the sets of the second-level cache that
// their stride's power of two leaves them.
bool is_read_in_place(Matrix left) {
  static const int64_t cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  const int64_t period = (left.column & -left.column) * left.element_size();
  return left.dtype == DType::kF32 &&
         (left.column <= kPanel || kBlockDepth * period <= cache_bytes);
}

Strided block_of(Matrix matrix, Range rows, Range depth, float* buffer, bool in_pairs) {
  const Matrix block = matrix.from(rows.start, depth.start);
  if (is_read_in_place(block)) return block.as_floats();
  if (block.column != 1) {
    (in_pairs ? pair_rows : widen_block)(block.transposed(), depth.size, rows.size, buffer,
                                         kBlockRows);
    return {buffer, 1, kBlockRows};
  }
  if (!in_pairs) {
    widen_block(block, rows.size, depth.size, buffer, kBufferRow);
  } else if (block.row % 2 == 0 && depth.size % 2 == 0) {
    return {block.as_floats().data, block.row / 2, 1};
  } else {
    for (int64_t i = 0; i < rows.size; ++i) {
      buffer[i * kBufferRow + depth.size / 2] = 0;
      std::memcpy(buffer + i * kBufferRow, block.from(i, 0).data, 2 * depth.size);
    }
  }
  return {buffer, kBufferRow, 1};
}

// Either way, the operand is read in the order in which it lies.
void pack_panels(Matrix matrix, Range depth, Range columns, float* panels, bool in_pairs) {
  const int64_t at_once = matrix.column == 1 ? 8 : depth.size;
  for (int64_t k = 0; k < depth.size; k += at_once) {
    for (int64_t j = 0; j < columns.size; j += kPanel) {
      float* const to =
          panels + j * terms_in(depth, in_pairs) + terms_in({0, k}, in_pairs) * kPanel;
      (in_pairs ? pair_rows : widen_block)(matrix.from(depth.start + k, columns.start + j),
                                           std::min(at_once, depth.size - k),
                                           std::min(kPanel, columns.size - j), to, kPanel);
    }
  }
}

void for_each_region(const KernelCall& call, int64_t batch, int64_t rows, int64_t columns,
                     int64_t depth, int64_t widest,
                     const std::function<void(int64_t, Range, Range)>& work) {
  const int64_t threads = threads_for(call, batch * rows * std::max<int64_t>(columns, 16) * depth);
  const int64_t panels = parts_in(columns, kPanel);
  int64_t across = parts_in(panels, widest);
  int64_t down = 1;
  // Each region reads its operands again, so there are no more than balance needs.
  while (batch * across * down % threads != 0 && batch * across * down <= 4 * threads) {
    const bool is_wide = columns / across >= rows / down && panels % (across + 1) == 0;
    ++(is_wide ? across : down);
  }
  for_each_task(call, threads, batch * across * down, [&](int64_t task) {
    work(task / down / across, Range::part(task % down, down, rows, kTileRows),
         Range::part(task / down % across, across, columns, kPanel));
  });
}

}  // namespace torch_pjrt::cpu
