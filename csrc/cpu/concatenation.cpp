// Joins many arrays of any type. XLA compiles code for each part, in more than linear time.
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

// For pieces of a few kilobytes, memcpy may go backwards, which the CPU's prefetcher cannot follow.
void copy_forwards(std::byte* to, const std::byte* from, int64_t bytes) {
  if (bytes < 1024) {
    std::memcpy(to, from, bytes);
    return;
  }
  with_widest_vectors([=]<int kLanes> {
    using Words = VectorOf<kLanes>::Words;
    constexpr int64_t kStep = sizeof(Words);
    int64_t i = 0;
    for (; i + kStep <= bytes; i += kStep) {
      *reinterpret_cast<Words*>(to + i) = *reinterpret_cast<const Words*>(from + i);
      asm("" : "+r"(i));  // Else the compiler calls memcpy.
    }
    if (i != bytes) std::memcpy(to + i, from + i, bytes - i);
  });
}

// (parts...) -> the whole, each [row, column], joined along the columns.
void concatenate_parts(const KernelCall& call) {
  const Array& whole = call.result(0);
  const int64_t size = size_of(whole.dtype);
  Dims starts = {0};
  for (const Array& part : call.operands) starts.push_back(starts.back() + part.dims[1] * size);
  const int64_t count = std::ssize(call.operands);
  // A piece is one part's share of a row. They are copied in the result's order.
  for_each_range(call, whole.dims[0] * count, parts_in(whole.dims[1], count), [&](Range pieces) {
    int64_t row = pieces.start / count;
    for (int64_t left = pieces.size, i = pieces.start % count; left > 0; ++row, i = 0) {
      for (; i < count && left > 0; ++i, --left) {
        const int64_t bytes = starts[i + 1] - starts[i];
        copy_forwards(static_cast<std::byte*>(whole.data) + row * starts.back() + starts[i],
                      static_cast<const std::byte*>(call.operand(i).data) + row * bytes, bytes);
      }
    }
  });
}

}  // namespace

const Kernel kConcatenate{
    "torch_pjrt.concatenate", {{.rank = 2, .repeats = true}}, {any(2)}, concatenate_parts};

}  // namespace torch_pjrt::cpu
