// The common random ops, with the numbers that ops/random.cpp gives. The others are compiled.
#include <ATen/ATen.h>

#include <cmath>
#include <numbers>

#include "interpret/own_kernels.h"

#include "interpret/parallel.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

int significand_bits(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return 8;
  if (dtype == at::kHalf) return 11;
  return dtype == at::kDouble ? 53 : 24;
}

// Fills a contiguous tensor with `convert` of the stream's numbers.
template <typename Number, typename Convert>
Tensor draw_into(const OwnCall& call, const Tensor& out, Convert convert) {
  const auto key = static_cast<uint64_t>(call.evaluation.scalars.back().bits);
  auto* const data = static_cast<Number*>(out.data_ptr());
  constexpr int64_t kAtOnce = int64_t{1} << 15;
  const int64_t count = out.numel();
  in_parallel((count + kAtOnce - 1) / kAtOnce, [&](int64_t part) {
    const int64_t end = std::min((part + 1) * kAtOnce, count);
    for (int64_t i = part * kAtOnce; i < end; ++i)
      data[i] = convert(scramble(key + i * 0x9e3779b97f4a7c15));
  });
  return out;
}

template <typename Number, typename Convert>
Tensor draw(const OwnCall& call, c10::IntArrayRef sizes, Convert convert) {
  return draw_into<Number>(call, at::empty(sizes, c10::CppTypeToScalarType<Number>::value),
                           convert);
}

// In [0, 1), exact in `dtype`, and in the type that arithmetic on that is done in.
Tensor unit(const OwnCall& call, c10::IntArrayRef sizes, at::ScalarType dtype) {
  const int bits = significand_bits(dtype);
  const auto fraction = [=, step = std::ldexp(1.0, -bits)](uint64_t x) {
    return static_cast<double>(static_cast<int64_t>(x >> (64 - bits))) * step;
  };
  return dtype == at::kDouble ? draw<double>(call, sizes, fraction)
                              : draw<float>(call, sizes, fraction);
}

// In (0, 1).
Tensor open_unit(const OwnCall& call, c10::IntArrayRef sizes) {
  return draw<double>(call, sizes,
                      [](uint64_t x) { return static_cast<double>(x >> 12) * 0x1p-52 + 0x1p-53; });
}

Tensor as_tensor(const c10::IValue& value, at::ScalarType dtype) {
  return value.isTensor() ? value.toTensor().to(dtype) : at::scalar_tensor(value.toScalar(), dtype);
}

bool uniform(const OwnCall& call) {
  const Tensor out = call.result(0);
  if (out.is_complex()) return false;
  const double from = call.find("from")->toDouble();
  const double to = call.find("to")->toDouble();
  out.copy_(unit(call, out.sizes(), out.scalar_type()).mul_(to - from).add_(from));
  out.masked_fill_(out == as_tensor(to, out.scalar_type()), from);
  return true;
}

bool normal(const OwnCall& call) {
  const Tensor out = call.result(0);
  if (out.is_complex()) return false;
  const at::ScalarType dtype = out.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const Tensor deviation = as_tensor(*call.find("std"), dtype);
  if (!(deviation >= 0).all().item<bool>()) return false;
  const double edge = 1 - std::ldexp(1.0, -significand_bits(dtype));
  const Tensor standard =
      unit(call, out.sizes(), dtype).mul_(2).sub_(edge).erfinv_().mul_(std::numbers::sqrt2);
  out.copy_(standard.mul_(deviation).add_(as_tensor(*call.find("mean"), dtype)));
  return true;
}

bool bernoulli(const OwnCall& call) {
  const c10::IValue& given = call.find("p") != nullptr ? *call.find("p") : call.arguments[0];
  const Tensor out = call.result(0);
  if (given.isDouble() && out.scalar_type() == at::kFloat && out.is_contiguous()) {  // Dropout's.
    if (!(given.toDouble() >= 0 && given.toDouble() <= 1)) return false;
    const auto bound =
        static_cast<uint64_t>(std::ceil(static_cast<float>(given.toDouble()) * 0x1p24));
    draw_into<float>(call, out, [bound](uint64_t x) {
      return static_cast<float>(static_cast<int>((x >> 40) < bound));
    });
    return true;
  }
  const Tensor p = as_tensor(given, at::kDouble);
  if (!((p >= 0) & (p <= 1)).all().item<bool>()) return false;
  out.copy_(unit(call, out.sizes(), at::kFloat) < p.to(at::kFloat));
  return true;
}

bool exponential(const OwnCall& call) {
  const Tensor out = call.result(0);
  out.copy_(open_unit(call, out.sizes()).log_().div_(-call.find("lambd")->toDouble()));
  return true;
}

bool random_integers(const OwnCall& call) {
  if (call.find("to") == nullptr) return false;
  const uint64_t from = call.find("from") != nullptr ? call.find("from")->toInt() : 0;
  const uint64_t count = call.find("to")->toInt() - from;
  const Tensor out = call.result(0);
  out.copy_(draw<int64_t>(call, out.sizes(), [=](uint64_t x) { return x % count + from; }));
  return true;
}

bool permutation(const OwnCall& call) {
  const Tensor out = call.result(0);
  // With its top bit flipped, an unsigned number has the same rank among signed ones.
  const Tensor keys =
      draw<int64_t>(call, out.sizes(), [](uint64_t x) { return x ^ (uint64_t{1} << 63); });
  out.copy_(keys.argsort(/*stable=*/true, 0));
  return true;
}

// A loop over the rows, since a policy or a decoder draws from few at a time.
bool multinomial(const OwnCall& call) {
  const Tensor weights = call.tensor(0).to(at::kDouble).contiguous();
  const int64_t width = weights.size(-1);
  const int64_t count = call.arguments[1].toInt();
  const bool replaces = call.arguments[2].toBool();
  const Tensor out = call.result(0);
  const Tensor units = open_unit(call, replaces ? out.sizes() : weights.sizes());
  const Tensor chosen = at::empty(out.sizes(), at::kLong);
  std::vector<double> scores(width);
  Dims order;
  for (int64_t row = 0; row < weights.numel() / width; ++row) {
    const std::span own(weights.const_data_ptr<double>() + row * width, width);
    const double* unit = units.const_data_ptr<double>() + row * units.size(-1);
    int64_t* picks = chosen.mutable_data_ptr<int64_t>() + row * count;
    std::partial_sum(own.begin(), own.end(), scores.begin());
    if (!std::ranges::all_of(own, [](double x) { return x >= 0 && x < HUGE_VAL; }) ||
        scores.back() <= 0)
      return false;
    if (replaces) {
      for (int64_t i = 0; i < count; ++i)
        picks[i] = std::min<int64_t>(
            std::ranges::upper_bound(scores, unit[i] * scores.back()) - scores.begin(), width - 1);
      continue;
    }
    for (int64_t i = 0; i < width; ++i) scores[i] = own[i] == 0 ? 0 : own[i] / -std::log(unit[i]);
    order = range(0, width);
    std::ranges::partial_sort(order, order.begin() + count, {},
                              [&](int64_t i) { return std::pair(-scores[i], i); });
    std::copy_n(order.begin(), count, picks);
  }
  out.copy_(chosen);
  return true;
}

}  // namespace

void add_random_kernels(OwnKernels& kernels) {
  kernels["aten::uniform_"] = uniform;
  kernels["aten::normal_"] = kernels["aten::normal"] = normal;
  kernels["aten::bernoulli_"] = kernels["aten::bernoulli"] = bernoulli;
  kernels["aten::exponential_"] = exponential;
  kernels["aten::random_"] = random_integers;
  kernels["aten::randperm"] = permutation;
  kernels["aten::multinomial"] = multinomial;
}

}  // namespace torch_pjrt::interpret
