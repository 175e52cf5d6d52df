// Running sums and products, in order and in float64, which gives the bits of PyTorch's CPU.
#include <array>
#include <functional>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

template <typename Element, typename Total, typename Combine>
void scan_with(const KernelCall& call, Total identity) {
  constexpr int64_t kLinesAtOnce = 256;
  const std::span<const int64_t> dims = call.operand(0).dims;
  const int64_t length = dims[1];
  const int64_t inner = dims[2];
  const auto* const input = static_cast<const Element*>(call.operand(0).data);
  auto* const output = static_cast<Element*>(call.result(0).data);
  const int64_t bands = parts_in(inner, kLinesAtOnce);
  for_each_range(call, dims[0] * bands, length * inner / bands, [&](Range tasks) {
    std::array<Total, kLinesAtOnce> totals;
    for (int64_t task = tasks.start; task < tasks.end(); ++task) {
      const Range lines = Range::part(task % bands, bands, inner);
      int64_t at = task / bands * length * inner + lines.start;
      if (inner == 1) {
        Total total = identity;
        for (const int64_t end = at + length; at < end; ++at)
          output[at] = static_cast<Element>(total = Combine()(total, input[at]));
        continue;
      }
      std::fill_n(totals.begin(), lines.size, identity);
      for (int64_t step = 0; step < length; ++step, at += inner) {
        for (int64_t i = 0; i < lines.size; ++i)
          output[at + i] = static_cast<Element>(totals[i] = Combine()(totals[i], input[at + i]));
      }
    }
  });
}

template <typename Element, typename Total>
void scan_of(const KernelCall& call) {
  call.config[0] != 0 ? scan_with<Element, Total, std::multiplies<>>(call, 1)
                      : scan_with<Element, Total, std::plus<>>(call, 0);
}

// ([outer, length, inner]) -> the same, of float32, float64 or int64. The configuration is whether
// it multiplies.
void scan(const KernelCall& call) {
  const DType dtype = call.operand(0).dtype;
  if (dtype == DType::kI64) return scan_of<uint64_t, uint64_t>(call);
  dtype == DType::kF32 ? scan_of<float, double>(call) : scan_of<double, double>(call);
}

}  // namespace

const Kernel kScan{"torch_pjrt.scan", {any(3)}, {any(3)}, scan};

}  // namespace torch_pjrt::cpu
