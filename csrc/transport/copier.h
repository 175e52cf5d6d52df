// Copies bytes into a ring that another core reads, by the faster of two kinds of store.
//
// Where the two cores share a cache, plain stores are fastest. Where they do not (two sockets, or
// two dies of one), each plain store first takes its line back from the reader, and stores that
// stream past the cache are several times as fast. Threads move, and a virtual machine hides where
// its cores are, so the choice is made by timing the copies themselves.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

namespace torch_pjrt::transport {

class Copier {
 public:
  // `ring` is aligned to a cache line. A later release store publishes the bytes.
  void copy(std::span<const std::byte> bytes, std::byte* ring);

 private:
  // Both in seconds per byte.
  double plain_cost_ = std::numeric_limits<double>::infinity();
  double streaming_cost_ = std::numeric_limits<double>::infinity();
  uint64_t timed_copies_ = 0;
};

}  // namespace torch_pjrt::transport
