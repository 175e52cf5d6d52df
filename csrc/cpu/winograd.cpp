// All arithmetic is on rows of 64 channels. A tile's transform has 4x4 points, and each point is a
// product of its own. They are taken four at a time, so that the operands stay in the cache.
#include "cpu/winograd.h"

#include <array>
#include <memory>
#include <vector>

#include "cpu/elements.h"
#include "cpu/gemm.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu::winograd {
namespace {

constexpr int64_t kMostTiles = 12 * kTileRows;
constexpr int64_t kTaps = 9;
constexpr int64_t kFewestChannels = 32;
constexpr int64_t kFewestTiles = 24;

using Row = std::array<float, kPanel>;
using Panel = std::array<Row, kMostTiles>;

struct alignas(64) Buffers {
  std::array<Row, 16 * kMostTiles> pixels;
  std::array<Row, 4 * kMostTiles> outputs;
  std::array<Row, kTaps * kPanel> weights;
  std::array<Panel, 4> left;
  std::array<Panel, 4> right;
  std::array<Panel, 16> sums;
  Row zeros;
  Row ignored;
};

Buffers& own_buffers() {
  thread_local const auto buffers = std::make_unique<Buffers>();
  return *buffers;
}

struct Images {
  explicit Images(const Array& array)
      : data(floats(array)),
        count(array.dims[0]),
        channels(array.dims[1]),
        height(array.dims[2]),
        width(array.dims[3]) {}

  int64_t panels() const { return parts_in(channels, kPanel); }
  Range panel(int64_t index) const { return Range::part(index, panels(), channels, kPanel); }

  float* data;
  int64_t count;
  int64_t channels;
  int64_t height;
  int64_t width;
};

// The tiles that are worked on together.
struct Region {
  int64_t tiles() const { return images.size * rows.size * columns.size; }

  template <typename Visit>
  [[gnu::always_inline]] void for_each_tile(const Visit& visit) const {
    for (int64_t image = 0, tile = 0; image < images.size; ++image) {
      for (int64_t y = 2 * rows.start; y < 2 * rows.end(); y += 2) {
        for (int64_t x = 2 * columns.start; x < 2 * columns.end(); x += 2)
          visit(tile++, image, y, x);
      }
    }
  }

  Range images;
  Range rows;
  Range columns;
};

std::vector<Region> regions_of(const Images& output) {
  const int64_t rows = parts_in(output.height, 2);
  const int64_t columns = parts_in(output.width, 2);
  const int64_t across = parts_in(columns, kMostTiles);
  const int64_t down = parts_in(rows, kMostTiles / parts_in(columns, across));
  const int64_t batches =
      parts_in(output.count, std::max<int64_t>(kMostTiles / (rows * columns), 1));
  std::vector<Region> regions;
  for (int64_t i = 0; i < batches * down * across; ++i) {
    regions.push_back({Range::part(i / across / down, batches, output.count),
                       Range::part(i / across % down, down, rows),
                       Range::part(i % across, across, columns)});
  }
  return regions;
}

// The pixels under a region's tiles, each with its channels side by side.
class Pixels {
 public:
  // A tile covers two pixels each way and `reach` more, from `top` and `left` before its own.
  Pixels(const Images& images, const Region& region, Range channels, Row* rows, Row& outside,
         int64_t reach = 0, int64_t top = 0, int64_t left = 0)
      : images_(images),
        batch_(region.images),
        channels_(channels),
        down_(covered(region.rows, reach, top, images.height)),
        across_(covered(region.columns, reach, left, images.width)),
        top_(top + down_.start),
        left_(left + across_.start),
        rows_(rows),
        outside_(&outside) {}

  [[gnu::always_inline]] float* at(int64_t image, int64_t y, int64_t x) const {
    const auto row = static_cast<uint64_t>(y - top_);
    const auto column = static_cast<uint64_t>(x - left_);
    const bool is_inside =
        row < static_cast<uint64_t>(down_.size) && column < static_cast<uint64_t>(across_.size);
    return (is_inside ? rows_ + (image * down_.size + row) * across_.size + column : outside_)
        ->data();
  }

  void load() const {
    for_each_run([&](float* planes, int64_t plane, Row* rows, int64_t count) {
      copy_block({planes, 1, plane}, count, channels_.size, rows->data(), kPanel);
    });
  }
  void store() const {
    for_each_run([&](float* planes, int64_t plane, Row* rows, int64_t count) {
      copy_block({rows->data(), 1, kPanel}, channels_.size, count, planes, plane);
    });
  }

 private:
  static Range covered(Range tiles, int64_t reach, int64_t before, int64_t size) {
    const int64_t start = std::clamp<int64_t>(2 * tiles.start - before, 0, size);
    return {start, std::clamp(2 * tiles.end() + reach - before, start, size) - start};
  }

  template <typename Move>
  void for_each_run(const Move& move) const {
    const int64_t plane = images_.height * images_.width;
    const int64_t lines = across_.size == images_.width ? down_.size : 1;
    for (int64_t image = 0; image < batch_.size; ++image) {
      float* const planes =
          images_.data + ((batch_.start + image) * images_.channels + channels_.start) * plane;
      for (int64_t y = 0; y < down_.size; y += lines) {
        move(planes + (down_.start + y) * images_.width + across_.start, plane,
             rows_ + (image * down_.size + y) * across_.size, lines * across_.size);
      }
    }
  }

  Images images_;
  Range batch_;
  Range channels_;
  Range down_;
  Range across_;
  int64_t top_;
  int64_t left_;
  Row* rows_;
  Row* outside_;
};

// Each of these makes the four points of one line of a transform.

TORCH_PJRT_WIDELY_VECTORIZED void transform_input(const Pixels& pixels, const Region& region,
                                                  int line, std::array<Panel, 4>& points) {
  const int64_t first = std::array{0, 1, 2, 1}[line];
  const int64_t second = std::array{2, 2, 1, 3}[line];
  const float sign = line == 1 ? 1 : -1;
  region.for_each_tile([&](int64_t tile, int64_t image, int64_t y, int64_t x)
                           __attribute__((always_inline)) {
                             std::array<const float*, 4> a{};
                             std::array<const float*, 4> b{};
                             for (int i = 0; i < 4; ++i) {
                               a[i] = pixels.at(image, y + first, x + i);
                               b[i] = pixels.at(image, y + second, x + i);
                             }
#pragma omp simd
                             for (int c = 0; c < kPanel; ++c) {
                               const float d0 = a[0][c] + sign * b[0][c];
                               const float d1 = a[1][c] + sign * b[1][c];
                               const float d2 = a[2][c] + sign * b[2][c];
                               const float d3 = a[3][c] + sign * b[3][c];
                               points[0][tile][c] = d0 - d2;
                               points[1][tile][c] = d1 + d2;
                               points[2][tile][c] = d2 - d1;
                               points[3][tile][c] = d1 - d3;
                             }
                           });
}

// A negative `step` between taps turns the weights around.
TORCH_PJRT_WIDELY_VECTORIZED void transform_weights(const Row* weights, int64_t step, int64_t count,
                                                    int line, std::array<Panel, 4>& points) {
  const float top = std::array{1.0F, 0.5F, 0.5F, 0.0F}[line];
  const float middle = std::array{0.0F, 0.5F, -0.5F, 0.0F}[line];
  const float bottom = std::array{0.0F, 0.5F, 0.5F, 1.0F}[line];
  for (int64_t i = 0; i < count; ++i) {
    const Row* const w = weights + i * kTaps + (step < 0 ? kTaps - 1 : 0);
#pragma omp simd
    for (int c = 0; c < kPanel; ++c) {
      const float g0 = top * w[0][c] + middle * w[3 * step][c] + bottom * w[6 * step][c];
      const float g1 = top * w[step][c] + middle * w[4 * step][c] + bottom * w[7 * step][c];
      const float g2 = top * w[2 * step][c] + middle * w[5 * step][c] + bottom * w[8 * step][c];
      points[0][i][c] = g0;
      points[1][i][c] = (g0 + g2 + g1) / 2;
      points[2][i][c] = (g0 + g2 - g1) / 2;
      points[3][i][c] = g2;
    }
  }
}

TORCH_PJRT_WIDELY_VECTORIZED void transform_gradient(const Pixels& pixels, const Region& region,
                                                     int line, std::array<Panel, 4>& points) {
  const float top = line == 3 ? 0 : 1;
  const float bottom = std::array{0.0F, 1.0F, -1.0F, -1.0F}[line];
  region.for_each_tile(
      [&](int64_t tile, int64_t image, int64_t y, int64_t x) __attribute__((always_inline)) {
        const std::array g = {pixels.at(image, y, x), pixels.at(image, y, x + 1),
                              pixels.at(image, y + 1, x), pixels.at(image, y + 1, x + 1)};
#pragma omp simd
        for (int c = 0; c < kPanel; ++c) {
          const float left = top * g[0][c] + bottom * g[2][c];
          const float right = top * g[1][c] + bottom * g[3][c];
          points[0][tile][c] = left;
          points[1][tile][c] = left + right;
          points[2][tile][c] = left - right;
          points[3][tile][c] = -right;
        }
      });
}

// These two transform the sums back, and add zero to `spoilt` for each result that is finite.

TORCH_PJRT_WIDELY_VECTORIZED void finish_outputs(const std::array<Panel, 16>& sums,
                                                 const Region& region, const Pixels& pixels,
                                                 Row& spoilt) {
  region.for_each_tile(
      [&](int64_t tile, int64_t image, int64_t y, int64_t x) __attribute__((always_inline)) {
        for (int down = 0; down < 2; ++down) {
          const Panel* const m = sums.data() + 4L * down;
          const float sign = down == 0 ? 1 : -1;
          float* const left = pixels.at(image, y + down, x);
          float* const right = pixels.at(image, y + down, x + 1);
#pragma omp simd
          for (int c = 0; c < kPanel; ++c) {
            const float s0 = m[0][tile][c] + sign * (m[4][tile][c] + m[8][tile][c]);
            const float s1 = m[1][tile][c] + sign * (m[5][tile][c] + m[9][tile][c]);
            const float s2 = m[2][tile][c] + sign * (m[6][tile][c] + m[10][tile][c]);
            const float s3 = m[3][tile][c] + sign * (m[7][tile][c] + m[11][tile][c]);
            const float a = left[c] = s0 + s1 + s2;
            const float b = right[c] = s1 - s2 - s3;
            spoilt[c] += a * 0 + b * 0;
          }
        }
      });
}

TORCH_PJRT_WIDELY_VECTORIZED void finish_weights(const std::array<Panel, 16>& sums, int64_t count,
                                                 Row* weights, Row& spoilt) {
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t down = 0; down < 3; ++down) {
      const Panel* const edge = sums.data() + (down == 0 ? 0 : 12);
      const float share = down == 1 ? 0 : 1;
      const float sign = down == 1 ? -1 : 1;
      Row* const w = weights + i * kTaps + 3 * down;
#pragma omp simd
      for (int c = 0; c < kPanel; ++c) {
        const auto column = [&](int j) {
          return share * edge[j][i][c] + (sums[4 + j][i][c] + sign * sums[8 + j][i][c]) / 2;
        };
        const float even = (column(1) + column(2)) / 2;
        const float a = w[0][c] = column(0) + even;
        const float b = w[2][c] = column(3) + even;
        w[1][c] = (column(1) - column(2)) / 2;
        spoilt[c] += a * 0 + b * 0;
      }
    }
  }
}

bool is_clean(const Row& spoilt, int64_t channels) {
  return std::all_of(spoilt.begin(), spoilt.begin() + channels, [](float x) { return x == 0; });
}

// The configuration is the groups, then the strides, padding and dilation, two numbers each.
bool applies(const KernelCall& call, const Array& weight, const Array& output) {
  const std::span<const int64_t> config = call.config;
  if (weight.dims.size() != 4 || weight.dims[2] != 3 || weight.dims[3] != 3) return false;
  const Images images(output);
  return config[1] == 1 && config[2] == 1 && config[3] <= 2 && config[4] <= 2 && config[5] == 1 &&
         config[6] == 1 && std::min(weight.dims[0], weight.dims[1]) >= kFewestChannels &&
         std::min(images.height, images.width) >= 2 &&
         images.count * images.height * images.width >= 4 * kFewestTiles;
}

int64_t threads_for_images(const KernelCall& call, const Images& input, const Images& output) {
  return threads_for(
      call, 4 * output.count * output.height * output.width * input.channels * output.channels);
}

// Whether a filter has both taps that are zero and others. The transforms mix the taps, so their
// rounding would let a masked pixel through.
bool has_masked_filter(const Array& weight) {
  const int64_t count = weight.dims[0] * weight.dims[1] * kTaps;
  bool has = false;
  with_elements(weight.data, weight.dtype, [&](const auto* taps) {
    const auto is_zero = [](auto tap) { return widen(tap) == 0; };
    with_widest_vectors([&]<int> {
      int has_zero = 0;
      for (int64_t i = 0; i < count; ++i) has_zero |= static_cast<int>(is_zero(taps[i]));
      for (int64_t i = 0; has_zero != 0 && !has && i < count; i += kTaps)
        has = std::count_if(taps + i, taps + i + kTaps, is_zero) % kTaps != 0;
    });
  });
  return has;
}

// Backwards, the weights are turned around, and their outputs are the inputs.
bool convolve(const KernelCall& call, bool is_backwards) {
  if (!applies(call, call.operand(1), call.result(0)) || has_masked_filter(call.operand(1)))
    return false;
  const Images input(call.operand(0));
  const Images output(call.result(0));
  const Matrix weight = Matrix::of(call.operand(1), call.operand(1).dims[1] * kTaps);
  const int64_t top = is_backwards ? 2 - call.config[3] : call.config[3];
  const int64_t left = is_backwards ? 2 - call.config[4] : call.config[4];
  const std::vector<Region> regions = regions_of(output);
  std::atomic<bool> is_finite = true;
  for_each_task(
      call, threads_for_images(call, input, output), std::ssize(regions) * output.panels(),
      [&](int64_t task) {
        Buffers& buffers = own_buffers();
        const Region& region = regions[task / output.panels()];
        const Range outs = output.panel(task % output.panels());
        for (int64_t panel = 0; panel < input.panels(); ++panel) {
          const Range ins = input.panel(panel);
          const Pixels pixels(input, region, ins, buffers.pixels.data(), buffers.zeros, 2, top,
                              left);
          pixels.load();
          if (is_backwards) {
            for (int64_t i = 0; i < ins.size; ++i) {
              const Matrix filters{weight.from(ins.start + i, outs.start * kTaps).data,
                                   weight.dtype, 1, kTaps};
              widen_block(filters, kTaps, outs.size, buffers.weights[i * kTaps].data(), kPanel);
            }
          } else {
            widen_block(weight.from(outs.start, ins.start * kTaps).transposed(), ins.size * kTaps,
                        outs.size, buffers.weights[0].data(), kPanel);
          }
          for (int line = 0; line < 4; ++line) {
            transform_input(pixels, region, line, buffers.left);
            transform_weights(buffers.weights.data(), is_backwards ? -1 : 1, ins.size, line,
                              buffers.right);
            for (int i = 0; i < 4; ++i) {
              multiply_block({{buffers.left[i][0].data(), kPanel, 1},
                              buffers.right[i][0].data(),
                              buffers.sums[4 * line + i][0].data(),
                              region.tiles(),
                              outs.size,
                              ins.size,
                              panel == 0});
            }
          }
        }
        const Pixels results(output, region, outs, buffers.outputs.data(), buffers.ignored);
        Row spoilt{};
        finish_outputs(buffers.sums, region, results, spoilt);
        results.store();
        if (!is_clean(spoilt, outs.size)) is_finite = false;
      });
  return is_finite;
}

}  // namespace

bool forward(const KernelCall& call) { return convolve(call, false); }

bool input_gradient(const KernelCall& call) { return convolve(call, true); }

bool weight_gradient(const KernelCall& call) {
  if (!applies(call, call.result(0), call.operand(1))) return false;
  const Images input(call.operand(0));
  const Images grad(call.operand(1));
  const std::vector<Region> regions = regions_of(grad);
  const int64_t threads = threads_for_images(call, input, grad);
  const int64_t blocks = input.panels() * grad.panels();
  // Few weights are no work for many threads, so each then sums over a share of the regions.
  const int64_t shares = std::min(parts_in(2 * threads, blocks), std::ssize(regions));
  const int64_t size = grad.channels * input.channels * kTaps;
  float* const result = floats(call.result(0));
  std::vector<float> other_shares((shares - 1) * size);
  std::atomic<bool> is_finite = true;
  for_each_task(call, threads, blocks * shares, [&](int64_t task) {
    Buffers& buffers = own_buffers();
    const int64_t share = task / blocks;
    const Range ins = input.panel(task % blocks % input.panels());
    const Range outs = grad.panel(task % blocks / input.panels());
    const Range own = Range::part(share, shares, std::ssize(regions));
    for (int64_t index = own.start; index < own.end(); ++index) {
      const Region& region = regions[index];
      const Pixels pixels(input, region, ins, buffers.pixels.data(), buffers.zeros, 2,
                          call.config[3], call.config[4]);
      const Pixels grads(grad, region, outs, buffers.outputs.data(), buffers.zeros);
      pixels.load();
      grads.load();
      for (int line = 0; line < 4; ++line) {
        transform_input(pixels, region, line, buffers.left);
        transform_gradient(grads, region, line, buffers.right);
        for (int i = 0; i < 4; ++i) {
          multiply_block({{buffers.left[i][0].data(), 1, kPanel},
                          buffers.right[i][0].data(),
                          buffers.sums[4 * line + i][0].data(),
                          ins.size,
                          outs.size,
                          region.tiles(),
                          index == own.start});
        }
      }
    }
    Row spoilt{};
    finish_weights(buffers.sums, ins.size, buffers.weights.data(), spoilt);
    float* const whole = share == 0 ? result : &other_shares[(share - 1) * size];
    copy_block({buffers.weights[0].data(), 1, kPanel}, outs.size, ins.size * kTaps,
               whole + (outs.start * input.channels + ins.start) * kTaps, input.channels * kTaps);
    if (!is_clean(spoilt, outs.size)) is_finite = false;
  });
  for (int64_t share = 0; share < shares - 1; ++share) {
    for (int64_t i = 0; i < size; ++i) result[i] += other_shares[share * size + i];
  }
  return is_finite;
}

}  // namespace torch_pjrt::cpu::winograd
