// Float32 max pooling, on arrays of planes. XLA's windows and scatters are slow scalar loops.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

void for_each_plane(const KernelCall& call, int64_t planes, int64_t size,
                    const std::function<void(int64_t)>& work) {
  for_each_range(call, planes, size, [&](Range own) {
    for (int64_t plane = own.start; plane < own.end(); ++plane) work(plane);
  });
}

// The places in a plane that some windows cover, with repeats where it reaches into the padding.
// They are by tap, then by window, so that the loop over windows has no dependence.
std::vector<int32_t> window_places(const KernelCall& call, Range windows) {
  const std::span<const int64_t> config = call.config;
  const auto along = [&](int axis, int64_t window, int64_t tap) {
    const int64_t size = call.operand(0).dims[1 + axis];
    const int64_t dilation = config[6 + axis];
    int64_t place = window * config[2 + axis] - config[4 + axis] + tap * dilation;
    if (place < 0) place += parts_in(-place, dilation) * dilation;
    if (place >= size) place -= parts_in(place - size + 1, dilation) * dilation;
    return std::max<int64_t>(place, 0);
  };
  const int64_t across = call.result(0).dims[2];
  const int64_t width = call.operand(0).dims[2];
  std::vector<int32_t> places(config[0] * config[1] * windows.size);
  int32_t* next = places.data();
  for (int64_t tap = 0; tap < config[0] * config[1]; ++tap) {
    for (int64_t i = windows.start / across; i * across < windows.end(); ++i) {
      const int64_t row = along(0, i, tap / config[1]) * width;
      const int64_t column_tap = tap % config[1];
      const int64_t end = std::min(across, windows.end() - i * across);
      for (int64_t j = std::max<int64_t>(windows.start - i * across, 0); j < end; ++j)
        *next++ = static_cast<int32_t>(row + along(1, j, column_tap));
    }
  }
  return places;
}

TORCH_PJRT_VECTORIZED void pool_plane(const float* __restrict input,
                                      std::span<const int32_t> places, int64_t count,
                                      float* __restrict best, int32_t* __restrict chosen) {
  std::copy_n(places.data(), count, chosen);
  for (int64_t i = 0; i < count; ++i) best[i] = input[chosen[i]];
  for (const int32_t* tap = places.data() + count; tap != places.data() + places.size();
       tap += count) {
    for (int64_t i = 0; i < count; ++i) {
      const int32_t place = tap[i];
      const float value = input[place];
      const bool wins =
          (static_cast<int>(value > best[i]) | static_cast<int>(std::isnan(value))) != 0;
      chosen[i] = wins ? place : chosen[i];
      best[i] = wins ? value : best[i];
    }
  }
}

// ([plane, row, column]) -> the maxima and their places. The configuration is the window's size,
// stride, padding and dilation, two numbers each.
void max_pool(const KernelCall& call) {
  const Array input = call.operand(0);
  const int64_t size = input.dims[1] * input.dims[2];
  const int64_t count = call.result(0).dims[1] * call.result(0).dims[2];
  auto* const best = static_cast<float*>(call.result(0).data);
  auto* const chosen = static_cast<int32_t*>(call.result(1).data);
  constexpr int64_t kMostPlaces = int64_t{1} << 17;
  const int64_t at_once = parts_in(kMostPlaces, call.config[0] * call.config[1]);
  for (int64_t first = 0; first < count; first += at_once) {
    const Range windows{first, std::min(at_once, count - first)};
    const std::vector<int32_t> places = window_places(call, windows);
    for_each_plane(call, input.dims[0], std::ssize(places), [&](int64_t plane) {
      pool_plane(static_cast<const float*>(input.data) + plane * size, places, windows.size,
                 best + plane * count + first, chosen + plane * count + first);
    });
  }
}

// ([plane, value], their places, which are in range) -> [plane, place], the sums.
void unpool(const KernelCall& call) {
  const int64_t count = call.operand(0).dims[1];
  const int64_t size = call.result(0).dims[1];
  const auto* const values = static_cast<const float*>(call.operand(0).data);
  const auto* const places = static_cast<const int32_t*>(call.operand(1).data);
  auto* const sums = static_cast<float*>(call.result(0).data);
  for_each_plane(call, call.result(0).dims[0], size, [&](int64_t plane) {
    std::fill_n(sums + plane * size, size, 0.0F);
    for (int64_t i = plane * count; i < (plane + 1) * count; ++i)
      sums[plane * size + places[i]] += values[i];
  });
}

}  // namespace

const Kernel kMaxPool{"torch_pjrt.max_pool", {f32(3)}, {f32(3), {DType::kI32, 3}}, max_pool};
const Kernel kUnpool{"torch_pjrt.unpool", {f32(2), {DType::kI32, 2}}, {f32(2)}, unpool};

}  // namespace torch_pjrt::cpu
