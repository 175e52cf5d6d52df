#pragma once

#include <atomic>
#include <cstdint>

namespace torch_pjrt::tensor {

// Marks a storage that holds a growing sequence of tokens. See dispatch/sequences.h.
class GrowingSequence {
 public:
  GrowingSequence() = default;
  GrowingSequence(const GrowingSequence&) = delete;
  GrowingSequence& operator=(const GrowingSequence&) = delete;
  ~GrowingSequence() { set_length(0); }

  static bool exists() { return count_.load(std::memory_order_relaxed) != 0; }
  // Zero unless the storage holds a growing sequence, or something of its size.
  int64_t length() const { return length_; }
  void set_length(int64_t length);

  std::atomic<bool> was_appended_to = false;

 private:
  static inline std::atomic<int64_t> count_ = 0;
  std::atomic<int64_t> length_ = 0;
};

inline void GrowingSequence::set_length(int64_t length) {
  if (length == 0 && length_.load(std::memory_order_relaxed) == 0) return;
  count_ += static_cast<int>(length != 0) - static_cast<int>(length_.exchange(length) != 0);
}

}  // namespace torch_pjrt::tensor
