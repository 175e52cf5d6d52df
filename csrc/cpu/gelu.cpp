// Float32 GELU of flat arrays, for the interpreter: XLA fuses its own with its neighbours. The
// configuration says whether it is the approximation by tanh. A result may replace an operand.
//
// GELU is x times a step from 0 to 1, and its slope is another such step. Each is a piecewise
// polynomial whose coefficients fit in registers, which takes half as long as a formula with an
// exponential.
#include <array>

#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

// A function with f(x) + f(-x) = 1 that is negligible below -6. Its error is about 1e-7.
class SmoothStep {
 public:
  // Each piece meets `exact` at Chebyshev's extrema. The last stays zero.
  explicit SmoothStep(double (*exact)(double)) {
    std::array<double, kTerms> nodes;
    for (int i = 0; i < kTerms; ++i)
      nodes[i] = (1 - std::cos(std::numbers::pi * i / (kTerms - 1))) / 2;
    for (int piece = 0; piece < kPieces - 1; ++piece) {
      std::array<double, kTerms> c;
      for (int i = 0; i < kTerms; ++i) c[i] = exact(-(piece + nodes[i]) / kPiecesPerUnit);
      // Newton's divided differences, and then his form multiplied out.
      for (int k = 1; k < kTerms; ++k) {
        for (int i = kTerms - 1; i >= k; --i) c[i] = (c[i] - c[i - 1]) / (nodes[i] - nodes[i - k]);
      }
      for (int k = kTerms - 2; k >= 0; --k) {
        for (int i = k; i < kTerms - 1; ++i) c[i] -= nodes[k] * c[i + 1];
      }
      for (int i = 0; i < kTerms; ++i) coefficients_[i][piece] = static_cast<float>(c[i]);
    }
  }

  // NaN is taken for a large negative number.
  template <int kLanes>
  void evaluate(const VectorOf<kLanes>::Type& x, VectorOf<kLanes>::Type& y) const {
    using Vector = VectorOf<kLanes>::Type;
    using Words = VectorOf<kLanes>::Words;
    Vector place =
        reinterpret_cast<Vector>(reinterpret_cast<Words>(x) & INT32_MAX) * kPiecesPerUnit;
    place = place < kPieces - 1 ? place : kPieces - 1;
    const Words piece = __builtin_convertvector(place, Words);
    place -= __builtin_convertvector(piece, Vector);
    look_up<kLanes>(coefficients_[kTerms - 1], piece, y);
    for (int i = kTerms - 2; i >= 0; --i) {
      Vector coefficient;
      look_up<kLanes>(coefficients_[i], piece, coefficient);
      y = y * place + coefficient;
    }
    y = x > 0 ? 1 - y : y;
  }

 private:
  static constexpr int kTerms = 6;
  static constexpr int kPieces = 16;
  static constexpr float kPiecesPerUnit = 2.5;

  std::array<std::array<float, kPieces>, kTerms> coefficients_{};
};

constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kCubic = 0.044715;

double normal_share(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double normal_slope(double x) {
  return normal_share(x) + x * std::exp(-x * x / 2) * kRootOfTwoOverPi / 2;
}
double tanh_share(double x) {
  return 1 / (1 + std::exp(-2 * kRootOfTwoOverPi * x * (1 + kCubic * x * x)));
}
double tanh_slope(double x) {
  return tanh_share(x) * (1 + tanh_share(-x) * 2 * kRootOfTwoOverPi * x * (1 + 3 * kCubic * x * x));
}

// The first operand times the step at the last.
template <bool kIsSlope>
void multiply_by_step(const KernelCall& call) {
  static const std::array steps = {SmoothStep(kIsSlope ? normal_slope : normal_share),
                                   SmoothStep(kIsSlope ? tanh_slope : tanh_share)};
  for_each_range(call, call.result(0).dims[0], 1, [&](Range some) {
    with_widest_vectors([&]<int kLanes> {
      using Vector = VectorOf<kLanes>::Type;
      const SmoothStep step = steps[call.config[0]];
      const float* const factors = floats(call.operand(0));
      const float* const input = floats(call.operands.back());
      float* const output = floats(call.result(0));
      const auto compute = [&](const float* factor, const float* from, float* to) {
        const Vector x = *reinterpret_cast<const Vector*>(from);
        Vector y;
        step.evaluate<kLanes>(x, y);
        if (kIsSlope) y += 0 * x;  // As on the CPU, only finite numbers have a slope.
        *reinterpret_cast<Vector*>(to) = *reinterpret_cast<const Vector*>(factor) * y;
      };
      const int64_t rest = some.size % kLanes;
      const int64_t end = some.end() - rest;
      for (int64_t i = some.start; i < end; i += kLanes)
        compute(factors + i, input + i, output + i);
      std::array<float, kLanes> factor{};
      std::array<float, kLanes> x{};
      std::copy_n(factors + end, rest, factor.data());
      std::copy_n(input + end, rest, x.data());
      compute(factor.data(), x.data(), x.data());
      std::copy_n(x.data(), rest, output + end);
    });
  });
}

}  // namespace

// (input) -> output
const Kernel kGelu{"torch_pjrt.gelu", {f32(1)}, {f32(1)}, multiply_by_step<false>};
// (grad, input) -> the input's gradient
const Kernel kGeluBackward{
    "torch_pjrt.gelu_backward", {f32(1), f32(1)}, {f32(1)}, multiply_by_step<true>};

}  // namespace torch_pjrt::cpu
