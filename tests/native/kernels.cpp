// Runs the tuned kernels on odd shapes, in arrays of exactly their size, for AddressSanitizer to
// watch. Every input is one, so a plain count gives each result.
#include "cpu/kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <random>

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

// Returns the first result. The others are float32 too, unless the kernel declares another dtype.
std::vector<float> run_on_ones(const Kernel& kernel, const std::vector<Dims>& operands,
                               const std::vector<Dims>& results, const Dims& config = {}) {
  std::deque<std::vector<float>> memory;
  const auto arrays_of = [&](const std::vector<Dims>& shapes, const ArraySpec* spec, float value) {
    std::vector<Array> arrays;
    for (const Dims& dims : shapes) {
      arrays.push_back({memory.emplace_back(product(dims), value).data(),
                        (spec++)->dtype.value_or(DType::kF32), dims});
    }
    return arrays;
  };
  const std::vector<Array> outputs = arrays_of(results, kernel.results.begin(), NAN);
  kernel({arrays_of(operands, kernel.operands.begin(), 1), outputs, config, SerialPool()});
  return memory[0];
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

void test_matmul(const Draw& up_to) {
  const int64_t batch = up_to(3);
  const int64_t rows = up_to(70);
  const int64_t depth = up_to(300);
  const int64_t columns = up_to(140);
  const bool left = up_to(2) == 1;
  const bool right = up_to(2) == 1;
  const Dims a = left ? Dims{batch, depth, rows} : Dims{batch, rows, depth};
  const Dims b = right ? Dims{batch, columns, depth} : Dims{batch, depth, columns};
  expect_all(run_on_ones(kMatmul, {a, b}, {{batch, rows, columns}}, {left, right}), depth);
  expect_all(run_on_ones(kThinMatmul, {{batch, 2, depth}, b}, {{batch, 2, columns}}, {!right}),
             depth);
}

void test_convolution(const Draw& up_to, bool suits_winograd) {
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
  expect_total(run_on_ones(kConvolution, {input, weight}, {output}, config), terms);
  expect_total(run_on_ones(kConvolutionInputGradient, {output, weight}, {input}, config), terms);
  expect_total(run_on_ones(kConvolutionWeightGradient, {input, output}, {weight}, config), terms);
}

void test_attention(const Draw& up_to) {
  const Dims key = {up_to(2), up_to(70), up_to(2), up_to(20)};
  const Dims query = {key[0], up_to(70), key[2] * up_to(2), key[3]};
  const Dims sums = pick(query, {0, 1, 2});
  const Dims mask = {key[0], 1, 1, key[1]};
  const Dims config = {std::bit_cast<int64_t>(0.01), up_to(2) - 1, 1};
  expect_all(run_on_ones(kAttention, {query, key, key, mask}, {query, sums}, config), 1);
  expect_all(run_on_ones(kAttentionBackward, {query, key, key, query, sums, query, mask},
                         {query, key, key}, config),
             0);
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
  expect_total(run_on_ones(kScan, {cube}, {cube}, {0, 4}), product(cube) * (row[0] + 1) / 2);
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
    test_matmul(up_to);
    test_convolution(up_to, seed % 4 == 0);
    test_attention(up_to);
    test_rows(up_to);
  }
  test_arguments_are_checked();
  std::cout << "passed\n";
}
