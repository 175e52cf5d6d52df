#include "transport/copier.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstring>

namespace torch_pjrt::transport {
namespace {

constexpr size_t kShortestTimedCopy = size_t{16} << 10;
// One copy in this many tries the kind of store that was last found slower.
constexpr uint64_t kTrialPeriod = 61;
// Streaming must win by this much, since it leaves the reader to fetch the bytes from memory.
constexpr double kStreamingHandicap = 1.5;
// A copy that was preempted must not decide alone.
constexpr double kFastestRise = 1.5;

void stream(std::span<const std::byte> bytes, std::byte* ring) {
  size_t done = 0;
#ifdef __SSE2__
  for (; done + sizeof(__m128i) <= bytes.size(); done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(ring + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes.data() + done)));
  }
  _mm_sfence();  // Atomics alone do not order these stores.
#endif
  std::memcpy(ring + done, bytes.data() + done, bytes.size() - done);
}

}  // namespace

void Copier::copy(std::span<const std::byte> bytes, std::byte* ring) {
  if (bytes.size() < kShortestTimedCopy) {
    std::memcpy(ring, bytes.data(), bytes.size());
    return;
  }
  const bool is_trial = ++timed_copies_ % kTrialPeriod == 2;
  const bool streams = (kStreamingHandicap * streaming_cost_ < plain_cost_) != is_trial;
  const auto start = std::chrono::steady_clock::now();
  if (streams) {
    stream(bytes, ring);
  } else {
    std::memcpy(ring, bytes.data(), bytes.size());
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  double& cost = streams ? streaming_cost_ : plain_cost_;
  // A coarse clock may show no time at all, and a cost of zero could never rise again.
  if (taken.count() > 0) {
    cost = std::min(taken.count() / static_cast<double>(bytes.size()), kFastestRise * cost);
  }
}

}  // namespace torch_pjrt::transport
