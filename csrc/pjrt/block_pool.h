#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <span>

namespace torch_pjrt::pjrt {

// Large blocks of host memory, whose pages stay resident when they are freed. Thread-safe. A pool
// is never unmapped.
class BlockPool {
 public:
  // Reserves addresses for as much as the machine has; without them, the pool is always full.
  BlockPool();

  // Page-aligned; null if there is no room.
  void* allocate(size_t bytes);
  bool owns(const void* block) const {
    return block >= reserved_.data() && block < reserved_.data() + reserved_.size();
  }
  void free(void* block);
  // Gives the pages of the free blocks back to the system.
  void trim();

 private:
  void add_free(std::byte* start, size_t bytes);
  void remove_free(std::map<std::byte*, size_t>::iterator block);

  std::span<std::byte> reserved_;
  std::mutex mutex_;
  std::map<std::byte*, size_t> used_;
  std::map<std::byte*, size_t> free_;
  std::set<std::pair<size_t, std::byte*>> free_by_size_;
};

}  // namespace torch_pjrt::pjrt
