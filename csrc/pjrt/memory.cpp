#include "pjrt/memory.h"

#include <fstream>
#include <string>

#include "base/text.h"
#include "pjrt/host_memory.h"

namespace torch_pjrt::pjrt {
namespace {

// For less, it is not worth asking what other processes have left.
constexpr int64_t kLargeBytes = int64_t{256} << 20;

bool host_has(int64_t bytes) {
  std::ifstream figures("/proc/meminfo");
  for (std::string word; figures >> word;) {
    int64_t kibibytes = 0;
    if (word == "MemAvailable:" && figures >> kibibytes) return bytes <= kibibytes * 1024;
  }
  return true;
}

bool host_has_after_trimming(int64_t bytes) {
  if (bytes < kLargeBytes || host_has(bytes)) return true;
  trim_pool();
  return host_has(bytes);
}

}  // namespace

void Memory::set_limit(int64_t bytes, bool is_host) {
  limit_ = bytes;
  is_host_ = is_host;
}

void Memory::check_size(int64_t bytes) const {
  if (bytes < 0 || bytes > limit_) refuse(bytes);
}

void Memory::require(int64_t bytes) {
  const int64_t total = used_ + bytes;
  if (total > limit_ || (is_host_ && !host_has_after_trimming(bytes))) refuse(bytes);
  for (int64_t seen = peak_; seen < total && !peak_.compare_exchange_weak(seen, total);) {
  }
}

void Memory::refuse(int64_t bytes) const {
  throw OutOfMemory(cat("xla out of memory: tried to allocate ", static_cast<uint64_t>(bytes) >> 20,
                        " MiB, with ", used() >> 20, " MiB of ", limit_ >> 20, " MiB in use"));
}

}  // namespace torch_pjrt::pjrt
