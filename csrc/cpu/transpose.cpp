// Transposes a batch of float32 matrices, as between an image's two layouts. XLA's is several times
// slower.
#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/packing.h"
#include "cpu/threads.h"

namespace torch_pjrt::cpu {
namespace {

// ([batch, row, column]) -> [batch, column, row], in square tiles that stay in the cache.
void transpose_batch(const KernelCall& call) {
  const int64_t rows = call.operand(0).dims[1];
  const int64_t columns = call.operand(0).dims[2];
  const int64_t down = parts_in(rows, kPanel);
  const int64_t across = parts_in(columns, kPanel);
  const int64_t size = rows * columns / down / across;
  for_each_range(call, call.operand(0).dims[0] * down * across, size, [&](Range tiles) {
    for (int64_t tile = tiles.start; tile < tiles.end(); ++tile) {
      const int64_t first = tile / down / across * rows * columns;
      const Range i = Range::part(tile / across % down, down, rows, 8);
      const Range j = Range::part(tile % across, across, columns, 8);
      copy_block(Strided{floats(call.operand(0)) + first, 1, columns}.from(j.start, i.start),
                 j.size, i.size, floats(call.result(0)) + first + j.start * rows + i.start, rows);
    }
  });
}

}  // namespace

const Kernel kTranspose{"torch_pjrt.transpose", {f32(3)}, {f32(3)}, transpose_batch};

}  // namespace torch_pjrt::cpu
