#include "pjrt/block_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <ranges>

namespace torch_pjrt::pjrt {
namespace {

constexpr size_t kChunk = size_t{2} << 20;
constexpr size_t kSpareChunks = 16;

}  // namespace

BlockPool::BlockPool(size_t bytes) {
  bytes = bytes / kChunk * kChunk;
  size_t mapped = bytes + kChunk;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  std::align(kChunk, bytes, start, mapped);
  madvise(start, bytes, MADV_HUGEPAGE);
  // Else a forked DataLoader worker keeps a copy of each page that this process then writes.
  madvise(start, bytes, MADV_WIPEONFORK);
  reserved_ = {static_cast<std::byte*>(start), bytes};
  is_resident_.resize(bytes / kChunk);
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
  used_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  const size_t offset = start - reserved_.data();
  for (size_t chunk = offset / kChunk; chunk * kChunk < offset + bytes; ++chunk) {
    if (!is_resident_[chunk]) ++resident_chunks_;
    is_resident_[chunk] = true;
  }
  // Blocks that keep growing never fit the gaps that the earlier ones left.
  release_chunks((peak_bytes_ + peak_bytes_ / 4) / kChunk + kSpareChunks);
  return start;
}

void BlockPool::free(void* block) {
  std::scoped_lock lock(mutex_);
  auto* start = static_cast<std::byte*>(block);
  size_t bytes = used_.extract(start).mapped();
  used_bytes_ -= bytes;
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
  release_chunks(0);
  peak_bytes_ = used_bytes_;
}

void BlockPool::release_chunks(size_t most) {
  for (const auto& [start, bytes] : std::views::reverse(free_)) {
    if (resident_chunks_ <= most) return;
    const size_t offset = start - reserved_.data();
    const size_t first = (offset + kChunk - 1) / kChunk;
    for (size_t chunk = (offset + bytes) / kChunk; chunk-- > first && resident_chunks_ > most;) {
      if (!is_resident_[chunk]) continue;
      madvise(&reserved_[chunk * kChunk], kChunk, MADV_DONTNEED);
      is_resident_[chunk] = false;
      --resident_chunks_;
    }
  }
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
