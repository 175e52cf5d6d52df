#include "pjrt/block_pool.h"

#include <sys/mman.h>
#include <unistd.h>

namespace torch_pjrt::pjrt {

BlockPool::BlockPool() {
  const size_t bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  madvise(start, bytes, MADV_HUGEPAGE);
  reserved_ = {static_cast<std::byte*>(start), bytes};
  add_free(reserved_.data(), bytes);
}

void* BlockPool::allocate(size_t bytes) {
  if (bytes > reserved_.size()) return nullptr;
  const size_t page = getpagesize();
  bytes = (bytes + page - 1) / page * page;
  std::scoped_lock lock(mutex_);
  const auto tightest = free_by_size_.lower_bound({bytes, nullptr});
  if (tightest == free_by_size_.end()) return nullptr;
  const auto [size, start] = *tightest;
  remove_free(free_.find(start));
  if (size > bytes) add_free(start + bytes, size - bytes);
  used_[start] = bytes;
  return start;
}

void BlockPool::free(void* block) {
  std::scoped_lock lock(mutex_);
  auto* start = static_cast<std::byte*>(block);
  size_t bytes = used_.extract(start).mapped();
  if (const auto next = free_.find(start + bytes); next != free_.end()) {
    bytes += next->second;
    remove_free(next);
  }
  if (auto before = free_.lower_bound(start); before != free_.begin()) {
    if (--before; before->first + before->second == start) {
      start = before->first;
      bytes += before->second;
      remove_free(before);
    }
  }
  add_free(start, bytes);
}

void BlockPool::trim() {
  std::scoped_lock lock(mutex_);
  for (const auto& [start, bytes] : free_) madvise(start, bytes, MADV_DONTNEED);
}

void BlockPool::add_free(std::byte* start, size_t bytes) {
  free_.emplace(start, bytes);
  free_by_size_.emplace(bytes, start);
}

void BlockPool::remove_free(std::map<std::byte*, size_t>::iterator block) {
  free_by_size_.erase({block->second, block->first});
  free_.erase(block);
}

}  // namespace torch_pjrt::pjrt
