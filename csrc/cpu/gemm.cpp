#include "cpu/gemm.h"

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
  Strip(const Gemm& product, Range rows, Range columns, int64_t depth)
      : product_(product),
        rows_(rows),
        columns_(columns),
        depth_(depth),
        layers_(parts_in(terms_in({0, depth}, product.in_pairs),
                         columns.size > kPanel ? kBlockDepth / 2 : kBlockDepth)),
        blocks_(parts_in(rows.size, kBlockRows)) {}

  void compute() const {
    for (int64_t layer = 0; layer < layers_; ++layer) {
      product_.pack_right(layer_at(layer), columns_, buffers_.right.data());
      for (int64_t block = 0; block < blocks_; ++block) {
        list_prefetches(layer, block);
        multiply_rows(layer, block_at(block));
      }
    }
  }

 private:
  struct alignas(64) Buffers {
    std::array<float, kBlockRows * kBufferRow> left;
    std::array<float, kMostPanels * kBlockDepth / 2 * kPanel> right;
    std::array<float, kMostPanels * kMostRows * kPanel> sums;
    PrefetchList prefetches;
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

  // The next block of the left operand, and a share of the next layer of the right one.
  void list_prefetches(int64_t layer, int64_t block) const {
    PrefetchList& list = buffers_.prefetches;
    list.clear();
    if (!product_.operands) return;
    const Range next = layer_at(layer + 1);
    const Range rows = block_at((block + 1) % blocks_);
    const Range inner = block + 1 < blocks_ ? layer_at(layer) : next;
    list.add(product_.operands->first.from(rows.start, inner.start), rows.size, inner.size);
    const Matrix right = product_.operands->second.from(next.start, columns_.start);
    if (right.column == 1) {
      const Range share = Range::part(block, blocks_, next.size);
      list.add(right.from(share.start, 0), share.size, columns_.size);
    } else {
      const Range share = Range::part(block, blocks_, columns_.size);
      list.add(right.from(0, share.start), next.size, share.size);
    }
  }

  void multiply_rows(int64_t layer, Range rows) const {
    const Range inner = layer_at(layer);
    Block block{.left = product_.left(rows, inner, buffers_.left.data()),
                .rows = rows.size,
                .depth = terms_in(inner, product_.in_pairs),
                .is_first = layer == 0,
                .prefetches = product_.operands ? &buffers_.prefetches : nullptr,
                .in_pairs = product_.in_pairs};
    for (int64_t column = 0; column < columns_.size; column += kPanel) {
      const Range columns{columns_.start + column, std::min(kPanel, columns_.size - column)};
      block.right = buffers_.right.data() + column * block.depth;
      block.columns = columns.size;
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
  int64_t depth_;
  int64_t layers_;
  int64_t blocks_;
  Buffers& buffers_ = own_buffers();
};

}  // namespace

void multiply(const Gemm& product, Range rows, Range columns, int64_t depth) {
  const int64_t width = product.panels * kPanel;
  const int64_t bands = parts_in(rows.size, kMostRows);
  for (int64_t band = 0; band < bands; ++band) {
    Range some = Range::part(band, bands, rows.size, kBlockRows);
    some.start += rows.start;
    for (int64_t column = columns.start; column < columns.end(); column += width)
      Strip(product, some, {column, std::min(width, columns.end() - column)}, depth).compute();
  }
}

Strided block_of(Matrix matrix, Range rows, Range depth, float* buffer, bool in_pairs) {
  const Matrix block = matrix.from(rows.start, depth.start);
  if (block.dtype == DType::kF32 && block.column <= kPanel) return block.as_floats();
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
