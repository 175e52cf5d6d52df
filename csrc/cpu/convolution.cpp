// Float32 convolutions of one group, as products of the weights and the input's patches. The matrix
// of patches has a row for each input channel and tap, and a column for each output pixel. The
// weights may be of a half type.
#include <array>
#include <utility>
#include <vector>

#include "base/type.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/winograd.h"

namespace torch_pjrt::cpu {
namespace {

// Pixels are moved this many at a time, and each image's are filled up to a multiple of it.
constexpr int64_t kGroup = 8;
using Floats = float __attribute__((vector_size(32), aligned(4)));
using Bits = int32_t __attribute__((vector_size(32), aligned(4), may_alias));

struct Planes {
  explicit Planes(const Array& array)
      : data(static_cast<float*>(array.data)),
        count(array.dims[0]),
        channels(array.dims[1]),
        sizes(array.dims.begin() + 2, array.dims.end()),
        plane(product(sizes)) {}

  float* at(int64_t index, int64_t channel) const {
    return data + (index * channels + channel) * plane;
  }

  float* data;
  int64_t count;
  int64_t channels;
  Dims sizes;
  int64_t plane;
};

[[gnu::always_inline]] inline const Bits& bits_at(const void* place) {
  return *static_cast<const Bits*>(place);
}

// These two move a group of pixels between the input and row `i`, column `j` of the patches.
// `inside` masks the padding. With a stride of two, each half of the group has a vector of its own.
struct Reader {
  [[gnu::always_inline]] void adjacent(int64_t i, int64_t j, float* place,
                                       const int32_t* inside) const {
    *reinterpret_cast<Bits*>(to + i * row + j) = bits_at(place) & bits_at(inside);
  }
  [[gnu::always_inline]] void alternate(int64_t i, int64_t j, float* low, float* high,
                                        const int32_t* inside) const {
    *reinterpret_cast<Bits*>(to + i * row + j) =
        __builtin_shufflevector(bits_at(low), bits_at(high), 0, 2, 4, 6, 8, 10, 12, 14) &
        bits_at(inside);
  }
  [[gnu::always_inline]] void single(int64_t i, int64_t j, const float* place) const {
    to[i * row + j] = place != nullptr ? *place : 0;
  }

  float* to;
  int64_t row;
};

struct Adder {
  [[gnu::always_inline]] void adjacent(int64_t i, int64_t j, float* place,
                                       const int32_t* inside) const {
    add(place, bits_at(panel + i * kPanel + j) & bits_at(inside));
  }
  [[gnu::always_inline]] void alternate(int64_t i, int64_t j, float* low, float* high,
                                        const int32_t* inside) const {
    const Bits terms = bits_at(panel + i * kPanel + j) & bits_at(inside);
    add(low, __builtin_shufflevector(terms, Bits{}, 0, 8, 1, 8, 2, 8, 3, 8));
    add(high, __builtin_shufflevector(terms, Bits{}, 4, 8, 5, 8, 6, 8, 7, 8));
  }
  [[gnu::always_inline]] void single(int64_t i, int64_t j, float* place) const {
    if (place != nullptr) *place += panel[i * kPanel + j];
  }
  [[gnu::always_inline]] static void add(float* place, const Bits& terms) {
    *reinterpret_cast<Floats*>(place) += reinterpret_cast<Floats>(terms);
  }

  const float* panel;
};

class Convolution {
 public:
  // The configuration is the groups, strides, padding and dilation.
  Convolution(const KernelCall& call, const Array& x, const Array& w, const Array& y)
      : input(x),
        weight(w),
        output(y),
        pixels((output.plane + kGroup - 1) / kGroup * kGroup),
        rows(input.channels * weight.plane),
        columns(input.count * pixels) {
    const size_t rank = input.sizes.size();
    // Each axis in turn multiplies the taps and the pixels.
    pixel_offsets_ = tap_offsets_ = {0};
    for (size_t axis = 0; axis < rank; ++axis) {
      add_axis(input.sizes[axis], weight.sizes[axis], output.sizes[axis], call.config[1 + axis],
               call.config[1 + rank + axis], call.config[1 + 2 * rank + axis]);
    }
    while (std::ssize(pixel_offsets_) < pixels) pixel_offsets_.push_back(pixel_offsets_.back() + 1);
    // The pixels that fill up the last group are in the padding for every tap.
    for (Axis& axis : axes_) axis.pixel_places.resize(pixels, INT32_MIN / 2);
    if (weight.plane * pixels > kLargestPaddingTable) return;
    inside_.resize(weight.plane * pixels);
    for (int64_t tap = 0; tap < weight.plane; ++tap)
      find_inside(tap, 0, pixels, &inside_[tap * pixels]);
  }

  TORCH_PJRT_VECTORIZED void read_patches(Range some_rows, Range some_columns, float* to,
                                          int64_t to_row) const {
    const Range everything{0, input.count * input.channels * input.plane};
    for_each_group(
        some_rows, some_columns, [&](int64_t) { return everything; }, Reader{to, to_row});
  }

  // Whole vectors are written, so only `channels` of these images may be touched.
  TORCH_PJRT_VECTORIZED void add_patches(Range some_rows, Range some_columns, const float* panel,
                                         Range channels) const {
    const auto planes_of = [&](int64_t image) {
      return Range{input.at(image, channels.start) - input.data, channels.size * input.plane};
    };
    for_each_group(some_rows, some_columns, planes_of, Adder{panel});
  }

  // Calls `visit` with each image's share of these columns: its output from `channel` on, how far
  // into the columns it starts, and how many of them are real pixels.
  template <typename Visit>
  void for_each_image(Range some_columns, int64_t channel, const Visit& visit) const {
    for (int64_t column = some_columns.start; column < some_columns.end();
         column += pixels - column % pixels) {
      const int64_t pixel = column % pixels;
      visit(output.at(column / pixels, channel) + pixel, column - some_columns.start,
            std::min(output.plane - pixel, some_columns.end() - column));
    }
  }

  Planes input;
  Planes weight;
  Planes output;
  int64_t pixels;
  int64_t rows;
  int64_t columns;

 private:
  // Along one axis, a tap of a pixel reads the input at the sum of their places.
  struct Axis {
    uint32_t size;
    std::vector<int32_t> pixel_places;
    std::vector<int32_t> tap_places;
  };

  void add_axis(int64_t size, int64_t taps, int64_t outputs, int64_t stride, int64_t padding,
                int64_t dilation) {
    const auto places = [](int64_t all, int64_t outer, int64_t count, int64_t step, int64_t first) {
      std::vector<int32_t> made;
      made.reserve(all + kGroup);
      for (int64_t i = 0; i < outer * count; ++i)
        made.insert(made.end(), all / outer / count,
                    static_cast<int32_t>(first + i % count * step));
      return made;
    };
    axes_.push_back({static_cast<uint32_t>(size),
                     places(output.plane, std::ssize(pixel_offsets_), outputs, stride, 0),
                     places(weight.plane, std::ssize(tap_offsets_), taps, dilation, -padding)});
    const auto extend = [size](Dims& offsets, int64_t count, int64_t step, int64_t first) {
      const Dims earlier = std::exchange(offsets, {});
      offsets.reserve(earlier.size() * count + kGroup);
      for (int64_t outer : earlier) {
        for (int64_t i = 0; i < count; ++i) offsets.push_back(outer * size + first + i * step);
      }
    };
    extend(pixel_offsets_, outputs, stride, 0);
    extend(tap_offsets_, taps, dilation, -padding);
  }

  // For some pixels: all ones, or zero where the tap is in the padding.
  [[gnu::always_inline]] void find_inside(int64_t tap, int64_t first_pixel, int64_t count,
                                          int32_t* __restrict inside) const {
    std::fill_n(inside, count, -1);
    for (const Axis& axis : axes_) {
      const int32_t* const places = &axis.pixel_places[first_pixel];
      const int32_t shift = axis.tap_places[tap];
      const uint32_t size = axis.size;
      for (int64_t i = 0; i < count; ++i)
        inside[i] &= static_cast<uint32_t>(places[i] + shift) < size ? -1 : 0;
    }
  }

  // Pixels move as vectors if their inputs are evenly spaced, and within `limits_of` their image.
  template <typename Limits, typename Mover>
  [[gnu::always_inline]] void for_each_group(Range some_rows, Range some_columns,
                                             const Limits& limits_of, const Mover mover) const {
    struct Group {
      int64_t first;  // Where its first pixel's input is, but for the channel and the tap.
      int64_t pixel;
      int64_t mask;         // Where its masks start among those of one tap.
      int64_t second_half;  // How much further its input is, with a stride of two; else zero.
      // It moves as vectors for this many shifts by those, from the least on.
      int64_t least_shift;
      uint64_t shifts;
    };
    std::array<Group, kBlockDepth / kGroup> groups;
    const int64_t count = some_columns.size / kGroup;
    for (int64_t g = 0, image = some_columns.start / pixels, pixel = some_columns.start % pixels;
         g < count; ++g) {
      const int64_t* const offsets = &pixel_offsets_[pixel];
      bool are_adjacent = true;
      bool alternate = true;
      for (int64_t lane = 1; lane < kGroup; ++lane) {
        const int64_t step = offsets[lane] - offsets[lane - 1];
        are_adjacent &= step == 1;
        alternate &= lane == kGroup / 2 ? step > 0 : step == 2;
      }
      const int64_t second_half = alternate ? offsets[kGroup / 2] - offsets[0] : 0;
      const Range limits = limits_of(image);
      const int64_t first = image * input.channels * input.plane + offsets[0];
      const int64_t shifts = are_adjacent || alternate
                                 ? std::max<int64_t>(limits.size - second_half - kGroup + 1, 0)
                                 : 0;
      groups[g] = {first,
                   pixel,
                   inside_.empty() ? g * kGroup : pixel,
                   second_half,
                   limits.start - first,
                   static_cast<uint64_t>(shifts)};
      pixel += kGroup;
      if (pixel == pixels) {
        pixel = 0;
        ++image;
      }
    }
    // Between these shifts, every group is one vector.
    int64_t lowest = INT64_MIN;
    int64_t highest = INT64_MAX;
    for (const Group& group : std::span(groups).first(count)) {
      const auto shifts = static_cast<int64_t>(group.second_half == 0 ? group.shifts : 0);
      lowest = std::max(lowest, group.least_shift);
      highest = std::min(highest, group.least_shift + shifts - 1);
    }
    float* const data = input.data;
    std::array<int32_t, kBlockDepth> own_masks;
    for (int64_t i = 0, channel = some_rows.start / weight.plane,
                 tap = some_rows.start % weight.plane;
         i < some_rows.size; ++i) {
      const int64_t shift = channel * input.plane + tap_offsets_[tap];
      const int32_t* const masks = inside_.empty() ? own_masks.data() : &inside_[tap * pixels];
      for (int64_t g = 0; inside_.empty() && g < count; ++g)
        find_inside(tap, groups[g].pixel, kGroup, &own_masks[g * kGroup]);
      const int64_t unchecked = shift >= lowest && shift <= highest ? count : 0;
#pragma GCC unroll 4
      for (int64_t g = 0; g < unchecked; ++g)
        mover.adjacent(i, g * kGroup, data + (groups[g].first + shift), masks + groups[g].mask);
      for (int64_t g = unchecked; g < count; ++g) {
        const Group& group = groups[g];
        const int32_t* const inside = masks + group.mask;
        if (static_cast<uint64_t>(shift - group.least_shift) < group.shifts) [[likely]] {
          float* const place = data + (group.first + shift);
          group.second_half == 0
              ? mover.adjacent(i, g * kGroup, place, inside)
              : mover.alternate(i, g * kGroup, place, place + group.second_half, inside);
          continue;
        }
        const int64_t* const offsets = &pixel_offsets_[group.pixel];
        const int64_t start = group.first + shift - offsets[0];
        for (int64_t lane = 0; lane < kGroup; ++lane) {
          mover.single(i, g * kGroup + lane,
                       inside[lane] != 0 ? data + (start + offsets[lane]) : nullptr);
        }
      }
      if (++tap == weight.plane) {
        tap = 0;
        ++channel;
      }
    }
  }

  // A tap of a pixel reads the input's plane at the sum of their offsets, unless that is padding.
  Dims pixel_offsets_;
  Dims tap_offsets_;
  std::vector<Axis> axes_;
  // What find_inside gives for each tap and pixel. Empty if that would be too large.
  std::vector<int32_t> inside_;
};

// With one tap, and a stride of one, the patches are the planes themselves. Small ones would waste
// lanes, so they are left to the general code, which joins those of several images.
bool multiply_planes(const KernelCall& call, bool is_backwards) {
  const Planes input(call.operand(0));
  const Planes weight(call.operand(1));
  const Planes output(call.result(0));
  const auto strides = call.config.subspan(1, input.sizes.size());
  if (weight.plane != 1 || input.sizes != output.sizes || std::ranges::max(strides) != 1 ||
      input.plane < (input.plane % 16 == 0 ? kPanel : 2 * kPanel)) {
    return false;
  }
  const std::array left = {int64_t{1}, weight.count, weight.channels};
  const std::array right = {input.count, input.channels, input.plane};
  const std::array product = {output.count, output.channels, output.plane};
  const std::array<Array, 3> arrays = {{{weight.data, call.operand(1).dtype, left},
                                        {input.data, DType::kF32, right},
                                        {output.data, DType::kF32, product}}};
  const std::array<int64_t, 2> config = {is_backwards ? 1 : 0, 0};
  kMatmul({std::span(arrays).first(2), std::span(arrays).last(1), config, call.threads});
  return true;
}

// (input, weight) -> output
void forward(const KernelCall& call) {
  if (multiply_planes(call, false) || winograd::forward(call)) return;
  const Convolution c(call, call.operand(0), call.operand(1), call.result(0));
  const Gemm product{[&](Range i, Range k, float* buffer) {
                       return block_of(Matrix::of(call.operand(1), c.rows), i, k, buffer);
                     },
                     [&](Range k, Range j, float* panel) { c.read_patches(k, j, panel, kPanel); },
                     [&](Range i, Range j, Strided sums) {
                       c.for_each_image(j, i.start, [&](float* out, int64_t column, int64_t count) {
                         copy_block(sums.from(0, column), i.size, count, out, c.output.plane);
                       });
                     }};
  for_each_region(
      call, 1, c.output.channels, c.columns, c.rows, 1,
      [&](int64_t, Range rows, Range columns) { multiply(product, rows, columns, c.rows); });
}

// (grad, weight) -> the input's gradient. Patches overlap, so a task has whole planes to itself.
void input_gradient(const KernelCall& call) {
  if (multiply_planes(call, true) || winograd::input_gradient(call)) return;
  const Convolution c(call, call.result(0), call.operand(1), call.operand(0));
  const int64_t threads = threads_for(call, c.rows * c.columns * c.output.channels);
  const int64_t batches = std::clamp<int64_t>(c.columns / (4 * kPanel), 1, c.input.count);
  const int64_t bands = batches < 4 * threads ? threads : 1;
  for_each_task(call, threads, batches * bands, [&](int64_t task) {
    const Range images = Range::part(task / bands, batches, c.input.count);
    const Range channels = Range::part(task % bands, bands, c.input.channels);
    for (int64_t image = images.start; image < images.end(); ++image) {
      std::fill_n(c.input.at(image, channels.start), channels.size * c.input.plane, 0.0F);
    }
    multiply({[&](Range i, Range k, float* buffer) {
                return block_of(Matrix::of(call.operand(1), c.rows).transposed(), i, k, buffer);
              },
              [&](Range k, Range j, float* panel) {
                c.for_each_image(j, k.start, [&](const float* grad, int64_t column, int64_t count) {
                  copy_block({grad, c.output.plane, 1}, k.size, count, panel + column, kPanel);
                });
              },
              [&](Range i, Range j, Strided sums) { c.add_patches(i, j, sums.data, channels); }},
             {channels.start * c.weight.plane, channels.size * c.weight.plane},
             {images.start * c.pixels, images.size * c.pixels}, c.output.channels);
  });
}

// (input, grad) -> the weight's gradient, which is worked out transposed.
void weight_gradient(const KernelCall& call) {
  if (winograd::weight_gradient(call)) return;
  const Convolution c(call, call.operand(0), call.result(0), call.operand(1));
  const Gemm product{
      [&](Range i, Range k, float* buffer) {
        c.read_patches(i, k, buffer, kBufferRow);
        return Strided{buffer, kBufferRow, 1};
      },
      [&](Range k, Range j, float* panel) {
        if (c.pixels != c.output.plane) std::fill_n(panel, k.size * kPanel, 0.0F);
        c.for_each_image(k, j.start, [&](const float* grad, int64_t row, int64_t count) {
          copy_block({grad, 1, c.output.plane}, count, j.size, panel + row * kPanel, kPanel);
        });
      },
      [&](Range i, Range j, Strided sums) {
        copy_block(sums.transposed(), j.size, i.size, c.weight.data + j.start * c.rows + i.start,
                   c.rows);
      }};
  for_each_region(
      call, 1, c.rows, c.output.channels, c.columns, 1,
      [&](int64_t, Range rows, Range columns) { multiply(product, rows, columns, c.columns); });
}

}  // namespace

const Kernel kConvolution{"torch_pjrt.convolution", {f32(), any()}, {f32()}, forward};
const Kernel kConvolutionInputGradient{
    "torch_pjrt.convolution_input_gradient", {f32(), any()}, {f32()}, input_gradient};
const Kernel kConvolutionWeightGradient{
    "torch_pjrt.convolution_weight_gradient", {f32(), f32()}, {f32()}, weight_gradient};

}  // namespace torch_pjrt::cpu
