#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <vector>

namespace torch_pjrt::pjrt {

// Large blocks of host memory, whose pages stay resident when they are freed, up to a quarter more
// than was ever in use at once. Thread-safe. A pool is never unmapped.
class BlockPool {
 public:
  // Reserves addresses for `bytes`; without them, the pool is always full.
  explicit BlockPool(size_t bytes);

  // Page-aligned; null if there is no room.
  void* allocate(size_t bytes);
  bool owns(const void* block) const {
    return block >= reserved_.data() && block < reserved_.data() + reserved_.size();
  }
  void free(void* block);
  // Gives the pages of the free blocks back to the system.
  void trim();

 private:
  // Gives free chunks back, the highest first, until at most `most` are resident.
  void release_chunks(size_t most);
  void add_free(std::byte* start, size_t bytes);
  void remove_free(std::map<std::byte*, size_t>::iterator block);

  std::span<std::byte> reserved_;
  std::mutex mutex_;
  std::map<std::byte*, size_t> used_;
  std::map<std::byte*, size_t> free_;
  std::set<std::pair<size_t, std::byte*>> free_by_size_;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
  // For each chunk, the size of a huge page, whether it may be resident.
  std::vector<bool> is_resident_;
  size_t resident_chunks_ = 0;
};

}  // namespace torch_pjrt::pjrt
