// Named counters and sampled metrics. Each lives for ever, so references to them may be kept.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "base/ranks.h"

namespace torch_pjrt {

using Counter = std::atomic<int64_t>;

class Metric {
 public:
  struct Data {
    int64_t count = 0;
    int64_t total = 0;
    // The latest samples: seconds since the epoch, and value.
    std::deque<std::pair<double, int64_t>> samples;
  };

  void add(int64_t value);
  Data data() const;
  void clear();

 private:
  mutable std::mutex mutex_;
  // Ranks that are threads each have their own.
  std::map<LocalRank, Data> by_rank_;
};

Counter& counter(const std::string& name);
Metric& metric(const std::string& name);

// Both leave out what has not been touched since it was cleared.
std::map<std::string, int64_t> counter_values();
std::map<std::string, Metric::Data> metric_values();
void clear_counters();
void clear_metrics();

class Stopwatch {
 public:
  int64_t nanoseconds() const {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace torch_pjrt
