// A stable sort of float32 rows, or of their first few. XLA's calls a function for each comparison.
#include <array>
#include <numeric>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

// An entry has its element's rank in the high half, and its position in the low one.
using Entries = std::vector<uint64_t>;

// Every NaN is the largest, and the two zeros are equal.
uint64_t entry_of(float x, int64_t position, bool descending) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const uint32_t size = bits & 0x7fffffff;
  const uint32_t signed_rank = bits == size ? 0x80000000 + size : 0x80000000 - size;
  const uint32_t rank = size > 0x7f800000 ? UINT32_MAX : signed_rank;
  return static_cast<uint64_t>(descending ? ~rank : rank) << 32 | position;
}

void radix_sort(Entries& entries, Entries& spare) {
  constexpr int kBits = 11;
  constexpr uint64_t kMask = (1 << kBits) - 1;
  spare.resize(entries.size());
  for (int shift = 32; shift < 64; shift += kBits) {
    std::array<uint32_t, kMask + 1> starts{};
    for (const uint64_t entry : entries) ++starts[entry >> shift & kMask];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0U);
    for (const uint64_t entry : entries) spare[starts[entry >> shift & kMask]++] = entry;
    entries.swap(spare);
  }
}

// Drops all but the `count` smallest, and returns the largest of those.
uint64_t keep_smallest(Entries& entries, int64_t count) {
  std::ranges::nth_element(entries, entries.begin() + count - 1);
  entries.resize(count);
  return entries.back();
}

// ([row, element]) -> the first values of each row in order, and their positions. The configuration
// says whether they descend.
void sort_rows(const KernelCall& call) {
  constexpr int64_t kShortestRadixSort = 256;
  const int64_t width = call.operand(0).dims[1];
  const int64_t wanted = call.result(0).dims[1];
  const bool descending = call.config[0] != 0;
  for_each_range(call, call.operand(0).dims[0], 8 * width, [&](Range rows) {
    Entries entries;
    Entries spare;
    for (int64_t row = rows.start; row < rows.end(); ++row) {
      const float* const x = floats(call.operand(0)) + row * width;
      entries.clear();
      uint64_t limit = UINT64_MAX;
      for (int64_t i = 0; i < width; ++i) {
        const uint64_t entry = entry_of(x[i], i, descending);
        if (entry > limit) continue;
        entries.push_back(entry);
        if (wanted < kShortestRadixSort && std::ssize(entries) == 2 * wanted + 16)
          limit = keep_smallest(entries, wanted);
      }
      if (wanted < kShortestRadixSort) {
        std::ranges::sort(entries);
      } else {
        radix_sort(entries, spare);
      }
      float* const values = floats(call.result(0)) + row * wanted;
      int64_t* const positions = static_cast<int64_t*>(call.result(1).data) + row * wanted;
      for (int64_t i = 0; i < wanted; ++i) {
        positions[i] = static_cast<uint32_t>(entries[i]);
        values[i] = x[positions[i]];
      }
    }
  });
}

}  // namespace

const Kernel kSort{"torch_pjrt.sort", {f32(2)}, {f32(2), {DType::kI64, 2}}, sort_rows};

}  // namespace torch_pjrt::cpu
