// Running sums and products, in order and in float64, which gives the bits of PyTorch's CPU.
#include <array>
#include <functional>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

template <typename Float, typename Combine>
void scan_with(const KernelCall& call, double identity) {
  constexpr int64_t kLinesAtOnce = 256;
  const std::span<const int64_t> dims = call.operand(0).dims;
  const int64_t length = dims[1];
  const int64_t inner = dims[2];
  const auto* const input = static_cast<const Float*>(call.operand(0).data);
  auto* const output = static_cast<Float*>(call.result(0).data);
  const int64_t bands = parts_in(inner, kLinesAtOnce);
  for_each_range(call, dims[0] * bands, length * inner / bands, [&](Range tasks) {
    std::array<double, kLinesAtOnce> totals;
    for (int64_t task = tasks.start; task < tasks.end(); ++task) {
      const Range lines = Range::part(task % bands, bands, inner);
      int64_t at = task / bands * length * inner + lines.start;
      if (inner == 1) {
        double total = identity;
        for (const int64_t end = at + length; at < end; ++at)
          output[at] = static_cast<Float>(total = Combine()(total, input[at]));
        continue;
      }
      std::fill_n(totals.begin(), lines.size, identity);
      for (int64_t step = 0; step < length; ++step, at += inner) {
        for (int64_t i = 0; i < lines.size; ++i)
          output[at + i] = static_cast<Float>(totals[i] = Combine()(totals[i], input[at + i]));
      }
    }
  });
}

template <typename Float>
void scan_of(const KernelCall& call) {
  call.config[0] != 0 ? scan_with<Float, std::multiplies<double>>(call, 1)
                      : scan_with<Float, std::plus<double>>(call, 0);
}

// ([outer, length, inner]) -> the same. The configuration is whether it multiplies, and the size of
// an element.
void scan(const KernelCall& call) {
  call.config[1] == sizeof(float) ? scan_of<float>(call) : scan_of<double>(call);
}

}  // namespace

const Kernel kScan{"torch_pjrt.scan", {{.rank = 3}}, {{.rank = 3}}, scan};

}  // namespace torch_pjrt::cpu
