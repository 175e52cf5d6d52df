// A view is served by the first of these that fits it:
//   1. a box in the storage, reshaped to a grid, which needs a constant offset;
//   2. a box at the origin of a window, which is cut out of the flat storage at any offset;
//   3. a gather or a scatter.
#include "ir/views.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "hlo/arrays.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::ir {
namespace {

using hlo::Op;

// A view's axes in the order of memory, without those that do not move through it.
struct Layout {
  explicit Layout(const Geometry& view) : axes(range(0, std::ssize(view.sizes))) {
    std::erase_if(axes, [&](int64_t i) { return view.sizes[i] == 1 || view.strides[i] == 0; });
    std::ranges::stable_sort(axes, std::greater<>(), [&](int64_t i) { return view.strides[i]; });
    for (int64_t axis : axes) {
      if (!strides.empty() && strides.back() == view.sizes[axis] * view.strides[axis]) {
        counts.back() *= view.sizes[axis];
        strides.back() = view.strides[axis];
      } else {
        counts.push_back(view.sizes[axis]);
        strides.push_back(view.strides[axis]);
      }
    }
    if (strides.empty() || strides.back() != 1) {
      counts.push_back(1);
      strides.push_back(1);
    }
    for (size_t i = 0; i < counts.size(); ++i) span += (counts[i] - 1) * strides[i];
  }

  // The same places, with an axis for each of those that the storage had.
  Layout with_axes_of(const Dims& dims) const {
    Layout finer = *this;
    int64_t stride = 1;
    for (int64_t size : std::views::reverse(dims)) {
      finer.cut_at(stride);
      stride *= size;
    }
    return finer;
  }

  void cut_at(int64_t stride) {
    const auto inner = std::ranges::lower_bound(strides, stride, std::greater()) - strides.begin();
    if (stride % strides[inner] != 0 || stride == strides[inner]) return;
    const int64_t fitting = std::min(stride / strides[inner], counts[inner]);
    if (counts[inner] % fitting != 0) return;
    counts.insert(counts.begin() + inner, counts[inner] / fitting);
    strides.insert(strides.begin() + inner, stride);
    counts[inner + 1] = fitting;
  }

  Dims axes;
  // Those axes with contiguous neighbours merged; the last stride is always one.
  Dims counts;
  Dims strides;
  int64_t span = 1;
};

struct Box {
  Dims grid;
  Dims starts;
  Dims limits;
};

std::optional<Box> find_box(const Layout& layout, int64_t elements, int64_t offset) {
  Box box;
  int64_t outer = elements;
  for (size_t i = 0; i < layout.counts.size(); ++i) {
    const int64_t stride = layout.strides[i];
    box.grid.push_back(outer / stride);
    box.starts.push_back(offset % outer / stride);
    box.limits.push_back(box.starts[i] + layout.counts[i]);
    if (outer % stride != 0 || box.limits[i] > box.grid[i]) return std::nullopt;
    outer = stride;
  }
  return box;
}

std::optional<Box> find_box(const Layout& layout, Op whole, Op offset) {
  const std::optional<int64_t> known = offset.known_integer();
  return known ? find_box(layout, whole.numel(), *known) : std::nullopt;
}

// For the partitioner, a box that merges none of the storage's axes, if there is one.
Layout layout_in(Op whole, const Geometry& view, Op offset) {
  Layout layout(view);
  if (whole.builder().target.partitions == 0) return layout;
  Layout finer = layout.with_axes_of(before_reshape(whole).dims());
  return find_box(finer, whole, offset) ? std::move(finer) : std::move(layout);
}

std::optional<Box> find_window_box(const Layout& layout) {
  return find_box(layout, layout.counts[0] * layout.strides[0], 0);
}

Op window_of(Op whole, const Layout& layout, const Box& box, Op offset) {
  const Op window = hlo::dynamic_slice(flatten(whole), {offset}, {layout.span});
  const Op zero = whole.builder().real(0, whole.dtype());
  return hlo::pad(window, zero, {0}, {product(box.grid) - layout.span});
}

Op read_box(Op whole, const Box& box) {
  return slice(reshape(whole, box.grid), box.starts, box.limits);
}

Op write_box(Op whole, const Box& box, Op update) {
  hlo::Ops starts;
  for (int64_t start : box.starts) starts.push_back(whole.builder().integer(start));
  return dynamic_update_slice(reshape(whole, box.grid), update, starts);
}

Op indices_of(const Layout& layout, Op offset) {
  const Type type{DType::kI64, joined(layout.counts, {1})};
  hlo::Builder& builder = offset.builder();
  for (int64_t i = 0; i < std::ssize(layout.counts); ++i) {
    offset = offset + hlo::iota(builder, type, i) * builder.integer(layout.strides[i]);
  }
  return offset;
}

Op read_part(Op whole, const Layout& layout, Op offset) {
  if (const auto box = find_box(layout, whole, offset)) return read_box(whole, *box);
  if (const auto box = find_window_box(layout)) {
    return read_box(window_of(whole, layout, *box, offset), *box);
  }
  return gather(flatten(whole), indices_of(layout, offset));
}

Op read_layout(Op whole, const Layout& layout, Op offset) {
  const std::optional<Box> box = find_box(layout, whole, offset);
  if (box && product(layout.counts) == whole.numel()) return whole;
  return bitcast(read_part(for_moving(whole), layout, offset), whole.dtype());
}

Op write_layout(Op whole, const Layout& layout, Op offset, Op update) {
  if (const auto box = find_box(layout, whole, offset)) return write_box(whole, *box, update);
  if (const auto box = find_window_box(layout)) {
    const Op window = write_box(window_of(whole, layout, *box, offset), *box, update);
    return dynamic_update_slice(flatten(whole), slice_axis(flatten(window), 0, 0, layout.span),
                                {offset});
  }
  return scatter(flatten(whole), indices_of(layout, offset), update,
                 [](Op /*old*/, Op fresh) { return fresh; });
}

// The first `count` * n elements, as n rows.
Op in_rows_of(Op x, int64_t count) {
  const int64_t rows = x.numel() / count;
  return reshape(slice_axis(flatten(x), 0, 0, rows * count), {rows, count});
}

Op write_bytes(Op whole, const Geometry& view, Op offset, Op update) {
  const int64_t size = size_of(view.dtype);
  Dims strides = view.strides;
  for (int64_t& stride : strides) stride *= size;
  const Geometry bytes(DType::kU8, joined(view.sizes, {size}), joined(strides, {1}));
  hlo::Builder& builder = whole.builder();
  const std::optional<int64_t> known = offset.known_integer();
  const Op written =
      write_view(reinterpret(whole, DType::kU8), bytes,
                 known ? builder.integer(*known * size) : offset * builder.integer(size),
                 reshape(reinterpret(update, DType::kU8), bytes.sizes));
  return reinterpret(written, dtype_after_write(whole.dtype(), view.dtype));
}

}  // namespace

Op reinterpret(Op whole, DType dtype) {
  if (whole.dtype() == dtype) return whole;
  if (whole.dtype() == DType::kBool) return reinterpret(convert(whole, DType::kU8), dtype);
  if (is_complex(whole.dtype())) {
    const Op column = in_rows_of(whole, 1);
    return reinterpret(hlo::concatenate({real(column), imag(column)}, 1), dtype);
  }
  if (dtype == DType::kBool) return convert(reinterpret(whole, DType::kU8), dtype);
  if (is_complex(dtype)) {
    const Op parts = in_rows_of(reinterpret(whole, real_of(dtype)), 2);
    return complex(slice_axis(parts, 1, 0, 1), slice_axis(parts, 1, 1, 1));
  }
  const int64_t ratio = size_of(dtype) / size_of(whole.dtype());
  return bitcast(ratio > 1 ? in_rows_of(whole, ratio) : whole, dtype);
}

Op read_view(Op whole, const Geometry& view, Op offset) {
  const Layout layout = layout_in(whole, view, offset);
  const Op in_memory_order = reshape(read_layout(reinterpret(whole, view.dtype), layout, offset),
                                     pick(view.sizes, layout.axes));
  Dims order = range(0, std::ssize(layout.axes));
  std::ranges::sort(order, {}, [&](int64_t i) { return layout.axes[i]; });
  const Op ordered = transpose(in_memory_order, order);
  if (ordered.numel() == product(view.sizes)) return reshape(ordered, view.sizes);
  return broadcast_in_dim(ordered, view.sizes, pick(layout.axes, order));
}

DType dtype_after_write(DType whole, DType view) {
  return whole == DType::kBool && view != DType::kBool ? DType::kU8 : whole;
}

Op write_view(Op whole, const Geometry& view, Op offset, Op update) {
  if (whole.dtype() != view.dtype) return write_bytes(whole, view, offset, update);
  const Layout layout = layout_in(whole, view, offset);
  const Dims repeated = other_axes(update.rank(), layout.axes);
  for (int64_t axis : repeated) update = slice_axis(update, axis, update.dim(axis) - 1, 1);
  update = reshape(transpose(update, joined(repeated, layout.axes)), layout.counts);
  return bitcast(write_layout(for_moving(whole), layout, offset, for_moving(update)),
                 whole.dtype());
}

}  // namespace torch_pjrt::ir
