// Float32 convolutions of one or two axes with a filter for each channel. A vector spans channels,
// so that any size, stride and dilation fills it. The configuration is that of the other
// convolutions, and then whether the images have their channels last.
#include "cpu/depthwise.h"

#include <array>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/packing.h"
#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace depthwise {
namespace {

// So many sums are in registers at once.
constexpr int64_t kSums = 9;
constexpr int64_t kTilePixels = 1024;
constexpr int64_t kTileWidth = 128;

int64_t lanes() { return has_avx512() ? 16 : 8; }

// Vector `a` of the sums is, over all `b`, factor `b` times the image at places[a] + offsets[b].
// With pixels for places it is a convolution, and with taps the gradient of its filter.
void correlate(const float* image, std::span<const int64_t> places,
               std::span<const int64_t> offsets, const float* factors, float* sums) {
  with_widest_vectors([&]<int kLanes> {
    using Vector = VectorOf<kLanes>::Type;
    for (size_t first = 0; first < places.size(); first += kSums) {
      const float* starts[kSums];
      Vector totals[kSums];
#pragma GCC unroll 9
      for (int i = 0; i < kSums; ++i) {
        starts[i] = image + places[std::min(first + i, places.size() - 1)];
        totals[i] = Vector{};
      }
      const auto* factor = reinterpret_cast<const Vector*>(factors);
      for (const int64_t offset : offsets) {
#pragma GCC unroll 9
        for (int i = 0; i < kSums; ++i)
          totals[i] += *factor * *reinterpret_cast<const Vector*>(starts[i] + offset);
        ++factor;
      }
#pragma GCC unroll 9
      for (int i = 0; i < kSums; ++i) reinterpret_cast<Vector*>(sums)[first + i] = totals[i];
    }
  });
}

struct ImageBatch {
  ImageBatch(const Array& array, bool channels_last)
      : data(floats(array)),
        count(array.dims[0]),
        channels(channels_last ? array.dims.back() : array.dims[1]),
        width(array.dims[array.dims.size() - (channels_last ? 2 : 1)]),
        height(array.dims.size() == 3 ? 1 : array.dims[channels_last ? 1 : 2]),
        pixel_step(channels_last ? channels : 1),
        channel_step(channels_last ? 1 : height * width) {}

  float* at(int64_t image, int64_t channel, int64_t y, int64_t x) const {
    return data + image * channels * height * width + channel * channel_step +
           (y * width + x) * pixel_step;
  }
  int64_t groups() const { return parts_in(channels, lanes()); }
  Range group(int64_t index) const {
    return {index * lanes(), std::min(lanes(), channels - index * lanes())};
  }

  float* data;
  int64_t count;
  int64_t channels;
  int64_t width;
  int64_t height;
  int64_t pixel_step;
  int64_t channel_step;
};

struct Box {
  Range rows;
  Range columns;
};

// Along one axis, tap `t` of output `i` reads place `i * stride + t * dilation - padding`. The
// input's pixels are `spread` places apart, with zeros between them.
struct Sweep {
  int64_t reach(int64_t outputs) const {
    return (outputs - 1) * stride + (taps - 1) * dilation + 1;
  }
  int64_t first_place(Range outputs) const { return outputs.start * stride - padding; }
  Range pixels_read(Range outputs, int64_t size) const {
    const auto pixel_from = [&](int64_t place) {
      return std::min(parts_in(std::max<int64_t>(place, 0), spread), size);
    };
    const int64_t start = pixel_from(first_place(outputs));
    return {start, pixel_from(first_place(outputs) + reach(outputs.size)) - start};
  }
  // The convolution that gives the input's gradient, but for the order of its taps.
  Sweep backwards() const { return {taps, 1, dilation, (taps - 1) * dilation - padding, stride}; }

  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;
  int64_t spread = 1;
};

std::array<Sweep, 2> axes_of(std::span<const int64_t> weight, std::span<const int64_t> config) {
  const size_t rank = weight.size() - 2;
  std::array<Sweep, 2> axes;
  for (size_t i = 0; i < rank; ++i)
    axes[2 - rank + i] = {weight[2 + i], config[1 + i], config[1 + 2 * rank + i],
                          config[1 + rank + i]};
  return axes;
}

// Room for so many vectors. `kUse` tells a thread's buffers apart.
template <int kUse>
float* own_vectors(int64_t count) {
  struct alignas(64) Line {
    std::array<float, 16> floats;
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), count + kSums));
  return lines[0].floats.data();
}

// Divides the output into tiles, and brings each one's input into the form of padded vectors.
class Tiles {
 public:
  Tiles(const ImageBatch& input, const ImageBatch& output, const std::array<Sweep, 2>& axes)
      : input_(input),
        output_(output),
        down_(axes[0]),
        across_(axes[1]),
        width_(parts_in(output.width, parts_in(output.width, kTileWidth))),
        row_(across_.reach(width_)),
        height_(std::min(std::max(kTilePixels / row_ / down_.stride, down_.taps), output.height)) {
    for (int64_t tap = 0; tap < down_.taps * across_.taps; ++tap) {
      taps.push_back(lanes() * (tap / across_.taps * down_.dilation * row_ +
                                tap % across_.taps * across_.dilation));
    }
    whole_places_ = places_in({{0, height_}, {0, width_}});
    last_places_ = places_in({{0, height_}, {0, (output.width - 1) % width_ + 1}});
    for (int64_t y = 0; y < output.height; y += height_) {
      for (int64_t x = 0; x < output.width; x += width_) {
        boxes.push_back(
            {{y, std::min(height_, output.height - y)}, {x, std::min(width_, output.width - x)}});
      }
    }
  }

  std::span<const int64_t> places_of(const Box& box) const {
    return std::span(box.columns.size == width_ ? whole_places_ : last_places_)
        .first(box.rows.size * box.columns.size);
  }

  const float* read_input(int64_t image, Range channels, const Box& box) const {
    const int64_t size = down_.reach(box.rows.size) * row_;
    float* const padded = own_vectors<0>(size);
    std::fill_n(padded, size * lanes(), 0.0F);
    const Range rows = down_.pixels_read(box.rows, input_.height);
    const Range columns = across_.pixels_read(box.columns, input_.width);
    if (rows.size == 0 || columns.size == 0) return padded;
    Strided from{input_.at(image, channels.start, rows.start, columns.start), input_.pixel_step,
                 input_.channel_step};
    // Rows that are too short to be transposed by themselves.
    if (from.column != 1 && columns.size == input_.width && input_.width < 8) {
      float* const staged = own_vectors<1>(rows.size * columns.size);
      copy_block(from, rows.size * columns.size, channels.size, staged, lanes());
      from = {staged, lanes(), 1};
    }
    const int64_t left = columns.start * across_.spread - across_.first_place(box.columns);
    for (int64_t y = 0; y < rows.size; ++y) {
      const int64_t top = (rows.start + y) * down_.spread - down_.first_place(box.rows);
      copy_block(from.from(y * input_.width, 0), columns.size, channels.size,
                 padded + (top * row_ + left) * lanes(), across_.spread * lanes());
    }
    return padded;
  }

  // Calls `move` with each run of the tile's pixels that are consecutive in the output: where it
  // is there, how far into the tile's vectors, and its length.
  template <typename Move>
  void for_each_run(int64_t image, Range channels, const Box& box, const Move& move) const {
    const int64_t rows = box.columns.size == output_.width ? box.rows.size : 1;
    for (int64_t y = 0; y < box.rows.size; y += rows) {
      move(output_.at(image, channels.start, box.rows.start + y, box.columns.start),
           y * box.columns.size * lanes(), rows * box.columns.size);
    }
  }

  int64_t threads(const KernelCall& call) const {
    const int64_t pixels = output_.count * output_.channels * output_.height * output_.width;
    return threads_for(call, pixels * (2 * kElementCost + std::ssize(taps)));
  }

  std::vector<Box> boxes;
  // Where each tap reads, from a pixel's place on.
  Dims taps;

 private:
  Dims places_in(const Box& box) const {
    Dims places;
    for (int64_t y = 0; y < box.rows.size; ++y) {
      for (int64_t x = 0; x < box.columns.size; ++x)
        places.push_back(lanes() * (y * down_.stride * row_ + x * across_.stride));
    }
    return places;
  }

  ImageBatch input_;
  ImageBatch output_;
  Sweep down_;
  Sweep across_;
  int64_t width_;
  int64_t row_;
  int64_t height_;
  Dims whole_places_;
  Dims last_places_;
};

// The input's gradient with no product that is not wanted. The tiles also multiply the zeros
// between and around the gradient's pixels, which makes NaN of an infinite weight.
void scatter_gradient(const ImageBatch& grad, const ImageBatch& input,
                      const std::array<Sweep, 2>& axes, const std::vector<float>& filters) {
  const auto& [down, across] = axes;
  const int64_t taps = down.taps * across.taps;
  std::fill_n(input.data, input.count * input.channels * input.height * input.width, 0.0F);
  for (int64_t plane = 0; plane < grad.count * grad.channels; ++plane) {
    const int64_t image = plane / grad.channels;
    const int64_t channel = plane % grad.channels;
    for (int64_t i = 0; i < grad.height * grad.width * taps; ++i) {
      const int64_t tap = i % taps;
      const int64_t row = i / taps / grad.width;
      const int64_t column = i / taps % grad.width;
      const int64_t y = row * down.stride + tap / across.taps * down.dilation - down.padding;
      const int64_t x =
          column * across.stride + tap % across.taps * across.dilation - across.padding;
      if (y < 0 || y >= input.height || x < 0 || x >= input.width) continue;
      *input.at(image, channel, y, x) +=
          *grad.at(image, channel, row, column) *
          filters[(channel / lanes() * taps + tap) * lanes() + channel % lanes()];
    }
  }
}

// (input, weight) -> output, or backwards (grad, weight) -> the input's gradient.
template <bool kBackwards>
void convolve(const KernelCall& call) {
  const ImageBatch input(call.operand(0), call.config.back() != 0);
  const ImageBatch output(call.result(0), call.config.back() != 0);
  std::array<Sweep, 2> axes = axes_of(call.operand(1).dims, call.config);
  if (kBackwards) axes = {axes[0].backwards(), axes[1].backwards()};
  Tiles tiles(input, output, axes);
  if (kBackwards) std::ranges::reverse(tiles.taps);
  const int64_t taps = std::ssize(tiles.taps);
  const int64_t boxes = std::ssize(tiles.boxes);
  std::vector<float> filters(input.groups() * taps * lanes());
  for (int64_t i = 0; i < input.groups(); ++i) {
    widen_block(Matrix::of(call.operand(1), taps).from(input.group(i).start, 0).transposed(), taps,
                input.group(i).size, &filters[i * taps * lanes()], lanes());
  }
  if (kBackwards && !std::ranges::all_of(filters, [](float x) { return std::isfinite(x); }))
    return scatter_gradient(input, output, axes_of(call.operand(1).dims, call.config), filters);
  for_each_task(call, tiles.threads(call), input.count * input.groups() * boxes, [&](int64_t task) {
    const Box& box = tiles.boxes[task % boxes];
    const int64_t group = task / boxes / input.count;
    const int64_t image = task / boxes % input.count;
    const Range channels = input.group(group);
    float* const sums = own_vectors<2>(box.rows.size * box.columns.size);
    correlate(tiles.read_input(image, channels, box), tiles.places_of(box), tiles.taps,
              &filters[group * taps * lanes()], sums);
    tiles.for_each_run(image, channels, box, [&](float* out, int64_t start, int64_t count) {
      output.channel_step == 1
          ? copy_block({sums + start, lanes(), 1}, count, channels.size, out, output.pixel_step)
          : copy_block({sums + start, 1, lanes()}, channels.size, count, out, output.channel_step);
    });
  });
}

// (input, grad) -> the weight's gradient. With few channels, each thread has a share of the tiles.
void weight_gradient(const KernelCall& call) {
  const ImageBatch input(call.operand(0), call.config.back() != 0);
  const ImageBatch grad(call.operand(1), call.config.back() != 0);
  const Tiles tiles(input, grad, axes_of(call.result(0).dims, call.config));
  const int64_t taps = std::ssize(tiles.taps);
  const int64_t boxes = std::ssize(tiles.boxes);
  const int64_t shares = parts_in(4 * tiles.threads(call), input.groups());
  std::vector<double> totals(shares * input.channels * taps);
  for_each_task(call, tiles.threads(call), shares * input.groups(), [&](int64_t task) {
    const Range channels = input.group(task / shares);
    const Range own = Range::part(task % shares, shares, input.count * boxes);
    double* const total = &totals[(task % shares * input.channels + channels.start) * taps];
    for (int64_t i = own.start; i < own.end(); ++i) {
      const Box& box = tiles.boxes[i % boxes];
      float* const grads = own_vectors<2>(box.rows.size * box.columns.size);
      tiles.for_each_run(i / boxes, channels, box, [&](float* in, int64_t start, int64_t count) {
        copy_block({in, grad.pixel_step, grad.channel_step}, count, channels.size, grads + start,
                   lanes());
      });
      float* const sums = own_vectors<3>(taps);
      correlate(tiles.read_input(i / boxes, channels, box), tiles.taps, tiles.places_of(box), grads,
                sums);
      for (int64_t lane = 0, width = lanes(); lane < channels.size; ++lane) {
        for (int64_t tap = 0; tap < taps; ++tap)
          total[lane * taps + tap] += sums[tap * width + lane];
      }
    }
  });
  const int64_t size = input.channels * taps;
  for (int64_t share = 1; share < shares; ++share) {
    for (int64_t i = 0; i < size; ++i) totals[i] += totals[share * size + i];
  }
  std::copy_n(totals.begin(), size, floats(call.result(0)));
}

}  // namespace
}  // namespace depthwise

bool is_depthwise(std::span<const int64_t> weight, std::span<const int64_t> config) {
  constexpr int64_t kLongestReach = 64;
  constexpr int64_t kLongestStride = 4;
  if (weight.size() > 4 || weight[0] != config[0] || weight[1] != 1 || weight[0] == 1) return false;
  return std::ranges::all_of(depthwise::axes_of(weight, config), [](const depthwise::Sweep& axis) {
    return axis.reach(1) <= kLongestReach && axis.stride <= kLongestStride;
  });
}

const Kernel kDepthwiseConvolution{
    "torch_pjrt.depthwise_convolution", {f32(), any()}, {f32()}, depthwise::convolve<false>};
const Kernel kDepthwiseConvolutionInputGradient{"torch_pjrt.depthwise_convolution_input_gradient",
                                                {f32(), any()},
                                                {f32()},
                                                depthwise::convolve<true>};
const Kernel kDepthwiseConvolutionWeightGradient{"torch_pjrt.depthwise_convolution_weight_gradient",
                                                 {f32(), f32()},
                                                 {f32()},
                                                 depthwise::weight_gradient};

}  // namespace torch_pjrt::cpu
