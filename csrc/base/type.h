// Element types and array types: the vocabulary that every layer shares.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace torch_pjrt {

enum class DType : uint8_t {
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC64,
  kC128,
};

int64_t size_of(DType dtype);
// The name users know, such as "float32".
std::string_view name_of(DType dtype);

constexpr bool is_signed_integer(DType dtype) {
  return dtype >= DType::kI8 && dtype <= DType::kI64;
}
constexpr bool is_integer(DType dtype) { return dtype >= DType::kI8 && dtype <= DType::kU64; }
constexpr bool is_float(DType dtype) { return dtype >= DType::kF16 && dtype <= DType::kF64; }
constexpr bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::kC64; }
constexpr bool is_inexact(DType dtype) { return dtype >= DType::kF16; }

// The type of a complex number's parts; any other type is its own.
constexpr DType real_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::kC64 ? DType::kF32 : DType::kF64;
}

// The type that arithmetic on `dtype` is carried out in.
constexpr DType math_type_of(DType dtype) { return is_half(dtype) ? DType::kF32 : dtype; }

using Dims = std::vector<int64_t>;

int64_t product(const Dims& dims);
// first, first + 1, ..., last - 1.
Dims range(int64_t first, int64_t last);
Dims joined(Dims head, const Dims& tail);
// dims[i] for each i of `positions`.
Dims pick(const Dims& dims, const Dims& positions);
// The axes below `rank` that are not in `axes`.
Dims other_axes(int64_t rank, const Dims& axes);
Dims inverse_permutation(const Dims& permutation);

// A dense row-major array.
struct Type {
  DType dtype = DType::kF32;
  Dims dims;

  int64_t rank() const { return static_cast<int64_t>(dims.size()); }
  int64_t numel() const { return product(dims); }
  int64_t bytes() const { return numel() * size_of(dtype); }
  bool operator==(const Type&) const = default;
};

// "float32[2, 3]".
std::string name_of(const Type& type);

}  // namespace torch_pjrt
