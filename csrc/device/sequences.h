// A generation loop appends to a few small integer tensors on every step: tokens, positions, a
// mask. Recorded, their ever new shapes would have the whole model compiled again for each token.
// So once a tensor is seen to grow from program to program, the host does the bookkeeping on it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

namespace torch_pjrt::device {

// What a storage remembers of this.
class Growth {
 public:
  Growth() = default;
  Growth(const Growth&) = delete;
  Growth& operator=(const Growth&) = delete;
  ~Growth() { set_length(0); }

  static bool exists() { return count_.load(std::memory_order_relaxed) != 0; }
  // Zero unless the storage holds a growing sequence, or something of its size.
  int64_t length() const { return length_; }
  void set_length(int64_t length);

  std::atomic<bool> was_appended_to = false;

 private:
  static inline std::atomic<int64_t> count_ = 0;
  std::atomic<int64_t> length_ = 0;
};

// Takes the arguments of `cat`, and notes if they make a sequence grow again.
void watch_append(const torch::jit::Stack& stack);
void note_appended(const at::Tensor& result);

// Runs the op, if it is bookkeeping on a sequence. Else it leaves the call ready for recording.
bool run_if_bookkeeping(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace torch_pjrt::device
