// Cache keys: sequences of integers that are hashed to find an entry and compared to accept it.
#pragma once

#include <bit>
#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

namespace torch_pjrt {

using CacheKey = std::vector<int64_t>;

// Appends a list behind its length, so that neighbouring lists cannot be confused.
template <typename List>
void append_list(CacheKey& key, const List& list) {
  key.push_back(static_cast<int64_t>(list.size()));
  for (auto word : list) key.push_back(word);
}

// The finalizer of SplitMix64: every input bit affects every output bit.
constexpr uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t unscramble(uint64_t x) {
  x = (x ^ (x >> 31) ^ (x >> 62)) * 0x319642b2d24d8ec3;
  x = (x ^ (x >> 27) ^ (x >> 54)) * 0x96de1b173f119089;
  return x ^ (x >> 30) ^ (x >> 60);
}
static_assert(unscramble(scramble(0xfedcba9876543210)) == 0xfedcba9876543210);

struct CacheKeyHash {
  size_t operator()(const CacheKey& key) const {
    uint64_t hash = 0;
    for (int64_t word : key) hash = (std::rotl(hash, 5) ^ word) * 0x517cc1b727220a95;
    return scramble(hash);
  }
};

// A thread-safe cache of things that are cheap to make again. When full it starts afresh.
template <typename Entry>
class Cache {
 public:
  // `make` runs outside the lock, so it may be slow, call Python, or use this cache.
  template <typename Make>
  Entry find_or_make(const CacheKey& key, Make make) {
    {
      std::scoped_lock lock(mutex_);
      if (auto found = entries_.find(key); found != entries_.end()) return found->second;
    }
    CacheKey kept = key;
    Entry entry = make();
    std::scoped_lock lock(mutex_);
    if (entries_.size() >= kCapacity) entries_.clear();
    return entries_.try_emplace(std::move(kept), std::move(entry)).first->second;
  }

 private:
  static constexpr size_t kCapacity = 8192;
  std::mutex mutex_;
  std::unordered_map<CacheKey, Entry, CacheKeyHash> entries_;
};

}  // namespace torch_pjrt
