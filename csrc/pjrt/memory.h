// Counts the device's bytes, so that work which would not fit is refused before it starts. On the
// CPU nothing else would refuse it: the kernel grants the memory, then kills the process.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <stdexcept>

namespace torch_pjrt::pjrt {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Memory {
 public:
  void set_limit(int64_t bytes, bool is_host);

  // Throws if one array of this size could never fit.
  void check_size(int64_t bytes) const;
  // Throws unless `bytes` more fit now; else they count towards the peak.
  void require(int64_t bytes);
  void add(int64_t bytes) { used_ += bytes; }

  int64_t used() const { return used_; }
  int64_t peak() const { return peak_; }
  int64_t limit() const { return limit_; }
  void reset_peak() { peak_ = used(); }

 private:
  [[noreturn]] void refuse(int64_t bytes) const;

  std::atomic<int64_t> used_ = 0;
  std::atomic<int64_t> peak_ = 0;
  int64_t limit_ = std::numeric_limits<int64_t>::max();
  bool is_host_ = false;
};

}  // namespace torch_pjrt::pjrt
