// Joins many arrays of any type. XLA compiles code for each part, in more than linear time.
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

// (parts...) -> the whole, each [row, column], joined along the columns.
void concatenate_parts(const KernelCall& call) {
  const Array& whole = call.result(0);
  const int64_t size = size_of(whole.dtype);
  Dims starts = {0};
  for (const Array& part : call.operands) starts.push_back(starts.back() + part.dims[1] * size);
  const int64_t count = std::ssize(call.operands);
  for_each_range(call, count, whole.dims[0] * whole.dims[1] / count, [&](Range parts) {
    for (int64_t row = 0; row < whole.dims[0]; ++row) {
      for (int64_t i = parts.start; i < parts.end(); ++i) {
        const int64_t bytes = starts[i + 1] - starts[i];
        std::memcpy(static_cast<std::byte*>(whole.data) + row * starts.back() + starts[i],
                    static_cast<const std::byte*>(call.operand(i).data) + row * bytes, bytes);
      }
    }
  });
}

}  // namespace

const Kernel kConcatenate{
    "torch_pjrt.concatenate", {{.rank = 2, .repeats = true}}, {any(2)}, concatenate_parts};

}  // namespace torch_pjrt::cpu
