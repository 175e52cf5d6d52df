// Runs the tuned kernels on odd shapes, in arrays of exactly their size, for AddressSanitizer to
// watch. Every input is one, so a plain count gives each result.
#include "cpu/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <numbers>
#include <random>

#include "cpu/elements.h"
#include "cpu/recurrent.h"
#include "expect.h"

namespace torch_pjrt::cpu {
namespace {

// Work is divided as for three threads, and done on one.
class SerialPool final : public ThreadPool {
 public:
  int64_t size() const override { return 3; }
  void run(int64_t count, const std::function<void(int64_t)>& work) const override {
    for (int64_t i = 0; i < count; ++i) work(i);
  }
};

template <typename Element>
std::vector<std::byte> filled_with(Element value, int64_t count) {
  std::vector<std::byte> bytes(count * sizeof(value));
  for (int64_t i = 0; i < count; ++i) std::memcpy(&bytes[i * sizeof(value)], &value, sizeof(value));
  return bytes;
}

std::vector<std::byte> ones(DType dtype, int64_t count) {
  if (dtype == DType::kF32) return filled_with(1.0F, count);
  if (dtype == DType::kBF16) return filled_with(to_bfloat16(1), count);
  if (dtype == DType::kF16) return filled_with(uint16_t{0x3c00}, count);
  return dtype == DType::kI8 ? filled_with(int8_t{1}, count) : filled_with(int64_t{1}, count);
}

// Returns the first result. Where the kernel takes any dtype, an operand has `dtype`, and a result
// is float32.
std::vector<float> run_on_ones(const Kernel& kernel, const std::vector<Dims>& operands,
                               const std::vector<Dims>& results, const Dims& config = {},
                               DType dtype = DType::kF32) {
  std::deque<std::vector<std::byte>> memory;
  std::vector<Array> outputs;
  for (const ArraySpec* spec = kernel.results.begin(); const Dims& dims : results) {
    const DType type = (spec++)->dtype.value_or(DType::kF32);
    const float start = std::ssize(outputs) < kernel.in_place ? 1 : NAN;
    memory.push_back(filled_with(start, product(dims) * size_of(type) / 4));
    outputs.push_back({memory.back().data(), type, dims});
  }
  std::vector<Array> inputs;
  for (const ArraySpec* spec = kernel.operands.begin(); const Dims& dims : operands) {
    const DType type = spec->dtype.value_or(dtype);
    if (!spec->repeats) ++spec;
    inputs.push_back({memory.emplace_back(ones(type, product(dims))).data(), type, dims});
  }
  kernel({inputs, outputs, config, SerialPool()});
  const auto* first = static_cast<const float*>(outputs[0].data);
  return {first, first + product(results[0])};
}

void expect_all(const std::vector<float>& values, double expected) {
  expect(std::ranges::all_of(values, [&](float x) { return std::abs(x - expected) < 1e-4; }));
}

void expect_total(const std::vector<float>& values, int64_t expected) {
  double total = 0;
  for (float value : values) total += value;
  expect(total == static_cast<double>(expected));
}

using Draw = std::function<int64_t(int64_t most)>;

void test_matmul(const Draw& up_to, DType dtype) {
  const int64_t batch = up_to(3);
  const int64_t rows = up_to(70);
  const int64_t depth = up_to(300);
  const int64_t columns = up_to(140);
  const bool left = up_to(2) == 1;
  const bool right = up_to(2) == 1;
  const Dims a = left ? Dims{batch, depth, rows} : Dims{batch, rows, depth};
  const Dims b = right ? Dims{batch, columns, depth} : Dims{batch, depth, columns};
  expect_all(run_on_ones(kMatmul, {a, b}, {{batch, rows, columns}}, {left, right}, dtype), depth);
  expect_all(run_on_ones(kMatmul, {{batch, 2, depth}, b, {columns}}, {{batch, 2, columns}},
                         {0, right}, dtype),
             depth + 1);
}

void test_convolution(const Draw& up_to, bool suits_winograd, DType dtype) {
  const int64_t taps = suits_winograd ? 3 : up_to(4);
  const int64_t stride = suits_winograd ? 1 : up_to(3);
  const int64_t padding = up_to(2) - 1;
  const int64_t least = suits_winograd ? 64 : 0;
  Dims input = {up_to(3), least + up_to(9)};
  const Dims weight = {least + up_to(9), input[1], taps, taps};
  Dims output = {input[0], weight[0]};
  int64_t terms = input[0] * weight[0] * weight[1];
  for (int axis = 0; axis < 2; ++axis) {
    input.push_back(taps + up_to(13));
    output.push_back((input.back() + 2 * padding - taps) / stride + 1);
    int64_t inside = 0;
    for (int64_t i = 0; i < output.back() * taps; ++i) {
      const int64_t place = i / taps * stride + i % taps - padding;
      inside += place >= 0 && place < input.back() ? 1 : 0;
    }
    terms *= inside;
  }
  const Dims config = {1, stride, stride, padding, padding, 1, 1};
  expect_total(run_on_ones(kConvolution, {input, weight}, {output}, config, dtype), terms);
  expect_total(run_on_ones(kConvolutionInputGradient, {output, weight}, {input}, config, dtype),
               terms);
  expect_total(run_on_ones(kConvolutionWeightGradient, {input, output}, {weight}, config), terms);

  terms /= weight[0];
  output[1] = input[1];
  const Dims filters = {input[1], 1, taps, taps};
  const int64_t channels_last = up_to(2) - 1;
  const Dims order = channels_last != 0 ? Dims{0, 2, 3, 1} : Dims{0, 1, 2, 3};
  const Dims x = pick(input, order);
  const Dims y = pick(output, order);
  const Dims how = joined(config, {channels_last});
  expect_total(run_on_ones(kDepthwiseConvolution, {x, filters}, {y}, how, dtype), terms);
  expect_total(run_on_ones(kDepthwiseConvolutionInputGradient, {y, filters}, {x}, how, dtype),
               terms);
  expect_total(run_on_ones(kDepthwiseConvolutionWeightGradient, {x, y}, {filters}, how), terms);
}

void test_attention(const Draw& up_to, DType dtype) {
  const Dims key = {up_to(2), up_to(70), up_to(2), up_to(20)};
  const Dims query = {key[0], up_to(70), key[2] * up_to(2), key[3]};
  const Dims sums = pick(query, {0, 1, 2});
  const Dims mask = {key[0], 1, 1, key[1]};
  const Dims config = {std::bit_cast<int64_t>(0.01), up_to(2) - 1, 1};
  expect_all(run_on_ones(kAttention, {query, key, key, mask}, {query, sums}, config), 1);
  expect_all(run_on_ones(kAttentionBackward, {query, key, key, query, sums, query, mask},
                         {query, key, key}, config),
             0);
  const Dims few = {key[0], query[2], up_to(3), key[3]};
  const Dims cache = pick(key, {0, 2, 1, 3});
  expect_all(run_on_ones(kThinAttention, {few, cache, cache, mask}, {few, pick(few, {0, 1, 2})},
                         config, dtype),
             1);
}

// With relu, each step's h is 2 plus the sum of the h before it.
void test_recurrent(const Draw& up_to) {
  const int64_t size = up_to(70);
  const Dims state = {up_to(9), size};
  const Dims states = joined({2}, state);
  for (const int64_t cell : {kLstm, kGru, kReluCell}) {
    const int64_t width = size * (cell == kReluCell ? 1 : 4 - cell);
    const Dims gates = {2, state[0], width};
    const Dims weight = {width, size};
    const std::vector<float> hs =
        run_on_ones(kRecur, {gates, state, state, weight, {width}}, {states, states}, {cell});
    const std::vector<float> grads =
        run_on_ones(kRecurBackward, {gates, gates, weight, states, state, states, states, states},
                    {gates, state, state, gates}, {cell});
    expect(std::isfinite(hs.back()) && std::isfinite(grads.back()));
    if (cell != kReluCell) continue;
    expect_total(hs, product(state) * (2 + (size + 2) * (size + 1)));
    expect_total(grads, product(state) * (2 + size));
  }
}

void test_rows(const Draw& up_to) {
  const Dims row = {up_to(100)};
  const Dims column = {up_to(9)};
  const Dims all = joined(column, row);
  const Dims cube = joined(all, {1 + up_to(20)});
  const int64_t one = std::bit_cast<int64_t>(1.0);
  expect_all(run_on_ones(kSoftmax, {all}, {all}, {0}), 1.0 / static_cast<double>(row[0]));
  expect_all(run_on_ones(kSoftmaxBackward, {all, all}, {all}, {0}), 1 - row[0]);
  expect_all(run_on_ones(kLayerNorm, {all, row, row}, {all, column, column}, {one}), 1);
  expect_all(run_on_ones(kLayerNormBackward, {all, all, row, column, column}, {all, row, row}), 0);
  expect_all(run_on_ones(kMoments, {cube}, {row, row, row}, {one}), 1);
  expect_all(run_on_ones(kGradientSums, {cube, cube, row}, {row, row}), cube[0] * cube[2]);
  expect_all(run_on_ones(kColumnSums, {all}, {row}), column[0]);
  const double share = std::erfc(-1 / std::numbers::sqrt2) / 2;
  expect_all(run_on_ones(kGelu, {row}, {row}, {0}), share);
  expect_all(run_on_ones(kGeluBackward, {row, row}, {row}, {0}),
             share + 1 / std::sqrt(2 * std::numbers::pi * std::numbers::e));
  expect_total(run_on_ones(kScan, {cube}, {cube}, {0}), product(cube) * (row[0] + 1) / 2);
  const Dims pair = {2, row[0]};
  expect_total(run_on_ones(kAddRows, {pair, pair, column, column, column}, {pair}),
               row[0] * (2 + column[0]));
  expect_all(run_on_ones(kTranspose, {cube}, {pick(cube, {0, 2, 1})}), 1);
  const Dims wide = {all[0], 250 + all[1]};
  expect_all(run_on_ones(kConcatenate, {all, wide}, {{all[0], all[1] + wide[1]}}), 1);
  const Dims lines = {cube[0], 2, up_to(2) == 1 ? 1 : row[0]};
  expect_total(run_on_ones(kResample, {lines, row, row, row}, {lines}),
               cube[0] * row[0] * lines[2]);
  const Dims columns = {cube[1], cube[0], 1};
  expect_all(run_on_ones(kMoments, {columns}, {column, column, column}, {one}), 1);
  expect_all(run_on_ones(kGradientSums, {columns, columns, column}, {column, column}), cube[1]);
  const Dims first = {2, up_to(300)};
  expect_all(run_on_ones(kSort, {{2, 299 + row[0]}}, {first, first}, {1}), 1);
  const Dims pooled = {cube[0], cube[1], (cube[2] - 1) / 2 + 1};
  expect_all(run_on_ones(kMaxPool, {cube}, {pooled, pooled}, {3, 3, 1, 2, 1, 1, 1, 1}), 1);
}

void test_arguments_are_checked() {
  try {
    run_on_ones(kSoftmax, {{4}}, {{4}}, {0});
    expect(false);
  } catch (const std::logic_error& error) {
    expect(std::string_view(error.what()).ends_with("to be float32 of rank 2, got float32[4]"));
  }
}

}  // namespace
}  // namespace torch_pjrt::cpu

int main() {  // NOLINT(bugprone-exception-escape): that fails the test.
  using namespace torch_pjrt::cpu;
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const Draw up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
    using enum torch_pjrt::DType;
    const auto dtype = std::array{kF32, kBF16, kF32, kF16, kBF16, kF32, kI8}[seed % 7];
    test_matmul(up_to, dtype);
    test_convolution(up_to, seed % 4 == 0, dtype);
    test_attention(up_to, dtype);
    if (seed % 4 == 0) test_recurrent(up_to);
    test_rows(up_to);
  }
  test_arguments_are_checked();
  std::cout << "passed\n";
}
