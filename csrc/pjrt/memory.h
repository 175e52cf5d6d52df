// Counts the device's bytes, so that work which would not fit is refused before it starts. On the
// CPU nothing else would refuse it: the kernel grants the memory, then kills the process.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>

namespace torch_pjrt::pjrt {

class OutOfMemory : public std::runtime_error {
 public:
  explicit OutOfMemory(const std::string& reason, const std::string& note = "");
  OutOfMemory with_note(const std::string& note) const { return OutOfMemory(reason_.what(), note); }

 private:
  std::runtime_error reason_;  // Unlike a string, it is copied without throwing.
};

class Memory {
 public:
  // `host_limit` is given for a device whose memory is the host's, and is shared by all such.
  void set_limit(int64_t bytes, std::optional<int64_t> host_limit);

  // Throws if one array of this size could never fit.
  void check_size(int64_t bytes) const;
  // Throws unless `bytes` more fit now; else they count towards the peak.
  void require(int64_t bytes);
  // Whether work that makes arrays of so many bytes in all comes anywhere near being refused.
  bool may_refuse(int64_t bytes) const;
  void add(int64_t bytes);

  // For tests: lets `skipped` calls of require() pass, and refuses the next `count`. Returns how
  // many refusals were still to come.
  int64_t inject_refusals(int64_t skipped, int64_t count);

  int64_t used() const { return used_; }
  int64_t peak() const { return peak_; }
  int64_t limit() const { return limit_; }
  void reset_peak() { peak_ = used(); }

 private:
  bool fits(int64_t bytes) const;
  [[noreturn]] void refuse(int64_t bytes) const;

  std::atomic<int64_t> used_ = 0;
  std::atomic<int64_t> peak_ = 0;
  int64_t limit_ = std::numeric_limits<int64_t>::max();
  std::optional<int64_t> host_limit_;
  std::atomic<int64_t> calls_to_skip_ = 0;
  std::atomic<int64_t> calls_to_refuse_ = 0;
};

}  // namespace torch_pjrt::pjrt
