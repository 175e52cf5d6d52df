#include "ir/evaluation.h"

#include <algorithm>
#include <cstring>

namespace torch_pjrt::ir {
namespace {

struct CopyAxis {
  int64_t size;
  // In bytes.
  int64_t to;
  int64_t from;
};

template <int64_t kBytes>
void copy_elements(std::byte* to, const std::byte* from, const CopyAxis& axis) {
  for (int64_t i = 0; i < axis.size; ++i)
    std::memcpy(to + i * axis.to, from + i * axis.from, kBytes);
}

// The innermost axis is the last. Under it lie `run` contiguous bytes.
void copy_axes(std::byte* to, const std::byte* from, std::span<const CopyAxis> axes, int64_t run) {
  if (axes.empty()) {
    std::memcpy(to, from, run);
  } else if (axes.size() == 1 && (run == 2 || run == 4)) {
    run == 2 ? copy_elements<2>(to, from, axes[0]) : copy_elements<4>(to, from, axes[0]);
  } else {
    for (int64_t i = 0; i < axes[0].size; ++i)
      copy_axes(to + i * axes[0].to, from + i * axes[0].from, axes.subspan(1), run);
  }
}

}  // namespace

void copy_strided(std::byte* to, const Dims& to_strides, const std::byte* from,
                  const Dims& from_strides, const Dims& sizes, int64_t element_size) {
  std::vector<CopyAxis> axes;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != 1)
      axes.push_back({sizes[i], to_strides[i] * element_size, from_strides[i] * element_size});
  }
  std::ranges::sort(axes, std::greater(), &CopyAxis::to);
  int64_t run = element_size;
  while (!axes.empty() && axes.back().to == run && axes.back().from == run) {
    run *= axes.back().size;
    axes.pop_back();
  }
  copy_axes(to, from, axes, run);
}

std::byte* Evaluation::allocate(size_t result) {
  if (!results[result])
    results[result] = pjrt::Buffer::allocate(result_geometries[result].stored.bytes());
  return results[result].data();
}

bool Evaluation::try_reuse(size_t result, size_t operand) {
  pjrt::Buffer* spare = operands[operand].spare;
  if (spare == nullptr || results[result] || !*spare ||
      !operand_geometries[operand].lies_like(result_geometries[result]))
    return false;
  results[result] = spare->reuse();
  has_reused = true;
  return true;
}

std::byte* Evaluation::overwrite(size_t result, size_t operand) {
  if (try_reuse(result, operand)) return results[result].data();
  const Geometry& from = operand_geometries[operand];
  const Geometry& to = result_geometries[result];
  if (from.lies_like(to)) {
    std::memcpy(allocate(result), operands[operand].data, from.extent);
  } else {
    copy_strided(allocate(result), to.stored_strides(), operands[operand].data, from.strides,
                 from.sizes, size_of(from.dtype));
  }
  return results[result].data();
}

}  // namespace torch_pjrt::ir
