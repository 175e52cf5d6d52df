#include "pjrt/memory.h"

#include <algorithm>

#include "base/text.h"
#include "pjrt/host_memory.h"

namespace torch_pjrt::pjrt {
namespace {

std::atomic<int64_t> used_by_host_devices = 0;

}  // namespace

// The batch-size finders of Accelerate and Lightning know the error by its last sentence.
OutOfMemory::OutOfMemory(const std::string& reason, const std::string& note)
    : std::runtime_error(str_cat("xla out of memory: ", reason, ". ", note,
                                 note.empty() ? "" : ". ",
                                 "Try a smaller batch, as for CUDA out of memory.")),
      reason_(reason) {}

void Memory::set_limit(int64_t bytes, std::optional<int64_t> host_limit) {
  limit_ = bytes;
  host_limit_ = host_limit;
}

void Memory::check_size(int64_t bytes) const {
  if (bytes < 0 || bytes > limit_) refuse(bytes);
}

void Memory::require(int64_t bytes) {
  if (calls_to_refuse_ > 0 && --calls_to_skip_ < 0) {
    --calls_to_refuse_;
    refuse(bytes);
  }
  if (!fits(bytes)) {
    trim_pool();
    trim_heap();
    if (!fits(bytes)) refuse(bytes);
  }
  const int64_t total = used_ + bytes;
  for (int64_t seen = peak_; seen < total && !peak_.compare_exchange_weak(seen, total);) {
  }
}

bool Memory::may_refuse(int64_t bytes) const {
  // For scratch inside ops, and for the programs in flight, whose memory is not counted yet.
  constexpr int64_t kMargin = 4;
  return calls_to_refuse_ > 0 || !fits(kMargin * std::min(bytes, INT64_MAX / kMargin));
}

void Memory::add(int64_t bytes) {
  used_ += bytes;
  if (host_limit_) used_by_host_devices += bytes;
}

int64_t Memory::inject_refusals(int64_t skipped, int64_t count) {
  calls_to_skip_ = skipped;
  return calls_to_refuse_.exchange(count);
}

bool Memory::fits(int64_t bytes) const {
  if (bytes > limit_ - used_) return false;
  return !host_limit_ || (bytes <= *host_limit_ - used_by_host_devices && host_can_give(bytes));
}

void Memory::refuse(int64_t bytes) const {
  throw OutOfMemory(str_cat("tried to allocate ", static_cast<uint64_t>(bytes) >> 20, " MiB, with ",
                            used() >> 20, " MiB of ", limit_ >> 20, " MiB in use"));
}

}  // namespace torch_pjrt::pjrt
