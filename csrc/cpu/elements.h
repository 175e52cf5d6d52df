// The narrow types that kernels read, and conversions of them that the compiler can vectorize.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>

#include "base/text.h"
#include "base/type.h"

namespace torch_pjrt::cpu {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

inline float widen(float x) { return x; }
inline float widen(int8_t x) { return x; }
inline float widen(BFloat16 x) { return std::bit_cast<float>(static_cast<uint32_t>(x) << 16); }

// No step makes a denormal float32, which XLA's threads would take for zero.
inline float widen(Float16 x) {
  const auto bits = static_cast<int32_t>(x);
  const int32_t size = bits & 0x7fff;
  const int32_t normal = (size << 13) + ((size >= 0x7c00 ? 224 : 112) << 23);
  const auto denormal = std::bit_cast<int32_t>(static_cast<float>(size) * 0x1p-24F);
  return std::bit_cast<float>((size < 0x400 ? denormal : normal) | (bits & 0x8000) << 16);
}

// To the nearest, and ties to even.
inline BFloat16 to_bfloat16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return static_cast<BFloat16>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded);
}

// Calls `work` with `data` as a pointer to its elements.
template <typename Work>
void with_elements(const void* data, DType dtype, const Work& work) {
  switch (dtype) {
    case DType::kF32:
      return work(static_cast<const float*>(data));
    case DType::kBF16:
      return work(static_cast<const BFloat16*>(data));
    case DType::kF16:
      return work(static_cast<const Float16*>(data));
    case DType::kI8:
      return work(static_cast<const int8_t*>(data));
    default:
      throw std::logic_error(str_cat("a kernel cannot read ", name_of(dtype), " as float32"));
  }
}

}  // namespace torch_pjrt::cpu
