#include "base/type.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "base/text.h"

namespace torch_pjrt {
namespace {

struct DTypeFacts {
  std::string_view name;
  int64_t size;
};

constexpr std::array<DTypeFacts, 15> kFacts = {{{"bool", 1},
                                                {"int8", 1},
                                                {"int16", 2},
                                                {"int32", 4},
                                                {"int64", 8},
                                                {"uint8", 1},
                                                {"uint16", 2},
                                                {"uint32", 4},
                                                {"uint64", 8},
                                                {"float16", 2},
                                                {"bfloat16", 2},
                                                {"float32", 4},
                                                {"float64", 8},
                                                {"complex64", 8},
                                                {"complex128", 16}}};

}  // namespace

int64_t size_of(DType dtype) { return kFacts.at(static_cast<size_t>(dtype)).size; }

std::string_view name_of(DType dtype) { return kFacts.at(static_cast<size_t>(dtype)).name; }

int64_t product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}

Dims range(int64_t first, int64_t last) {
  Dims out(std::max<int64_t>(last - first, 0));
  std::iota(out.begin(), out.end(), first);
  return out;
}

Dims joined(Dims head, const Dims& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

Dims pick(const Dims& dims, const Dims& positions) {
  Dims out;
  for (int64_t position : positions) out.push_back(dims.at(position));
  return out;
}

Dims other_axes(int64_t rank, const Dims& axes) {
  Dims out = range(0, rank);
  std::erase_if(out, [&](int64_t axis) { return std::ranges::count(axes, axis) != 0; });
  return out;
}

Dims inverse_permutation(const Dims& permutation) {
  Dims out(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) out[permutation[i]] = i;
  return out;
}

std::string name_of(const Type& type) {
  return std::string(name_of(type.dtype)) + '[' + join(type.dims) + ']';
}

}  // namespace torch_pjrt
