#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace torch_pjrt::trace {

enum class Length : uint8_t {
  kShort,
  kLong,    // Worth cutting at a natural boundary, such as the end of a backward pass.
  kCutNow,  // Too long to wait for one.
};

// Chooses where to cut a tape that has grown too long, so that a loop is always cut at the same
// point of its body and its programs repeat. That point is wherever the hash of the latest
// primitives is lowest.
class LengthLimit {
 public:
  Length advance(uint64_t fingerprint, int64_t ops) {
    recent_ = (recent_ << 4) + fingerprint;
    length_ += ops;
    if (length_ <= kLong) return Length::kShort;
    if (length_ <= kSearchEnd) {
      lowest_ = std::min(lowest_, recent_);
      return Length::kLong;
    }
    return recent_ <= lowest_ || length_ >= kLongest ? Length::kCutNow : Length::kLong;
  }

 private:
  static constexpr int64_t kLong = 6000;
  static constexpr int64_t kSearchEnd = 2 * kLong;
  static constexpr int64_t kLongest = 3 * kLong;

  int64_t length_ = 0;
  uint64_t recent_ = 0;  // A primitive has been shifted out after sixteen more.
  uint64_t lowest_ = std::numeric_limits<uint64_t>::max();
};

}  // namespace torch_pjrt::trace
