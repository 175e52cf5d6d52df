#include "pjrt/buffer.h"

#include <cstring>

#include "pjrt/host_memory.h"

namespace torch_pjrt::pjrt {

Buffer Buffer::allocate(int64_t bytes) {
  void* block = allocate_block(bytes);
  return {block, Owner(block, &free_block)};
}

Buffer Buffer::staged(const void* data, int64_t bytes) {
  Buffer buffer = allocate(bytes);
  std::memcpy(buffer.data(), data, bytes);
  return buffer;
}

Buffer Buffer::reuse() {
  view_.reset();
  on_other_devices_.clear();
  is_reused_ = handle_ != nullptr;
  return std::move(*this);
}

const Sharding& Buffer::sharding() const {
  static const Sharding& whole = *new Sharding();
  return sharding_ ? *sharding_ : whole;
}

void Buffer::count_in(Memory& memory, int64_t bytes) {
  constexpr int64_t kLargestDropped = int64_t{32} << 10;
  if (counted_) return;
  memory.add(bytes);
  counted_ = {&memory, Uncount{bytes}};
  handle_.get_deleter().may_wait = bytes <= kLargestDropped;
}

}  // namespace torch_pjrt::pjrt
