#include "base/metrics.h"

#include "base/process.h"

namespace torch_pjrt {
namespace {

constexpr size_t kKeptSamples = 1024;

template <typename Entry>
class Registry {
 public:
  Entry& operator[](const std::string& name) {
    std::scoped_lock lock(mutex_);
    return entries_[name];
  }

  template <typename Visit>
  void for_each(Visit visit) {
    std::scoped_lock lock(mutex_);
    for (auto& [name, entry] : entries_) visit(name, entry);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

// Both are functions, since static initializers look names up too.
Registry<Counter>& all_counters() {
  static const NoDestructor<Registry<Counter>> counters;
  return *counters;
}

Registry<Metric>& all_metrics() {
  static const NoDestructor<Registry<Metric>> metrics;
  return *metrics;
}

}  // namespace

void Metric::add(int64_t value) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::scoped_lock lock(mutex_);
  Data& data = by_rank_[current_rank()];
  ++data.count;
  data.total += value;
  data.samples.emplace_back(now.count(), value);
  if (data.samples.size() > kKeptSamples) data.samples.pop_front();
}

Metric::Data Metric::data() const {
  std::scoped_lock lock(mutex_);
  const auto found = by_rank_.find(current_rank());
  return found != by_rank_.end() ? found->second : Data();
}

void Metric::clear() {
  std::scoped_lock lock(mutex_);
  by_rank_.erase(current_rank());
}

Counter& counter(const std::string& name) { return all_counters()[name]; }

Metric& metric(const std::string& name) { return all_metrics()[name]; }

std::map<std::string, int64_t> counter_values() {
  std::map<std::string, int64_t> values;
  all_counters().for_each([&](const std::string& name, const Counter& count) {
    if (count != 0) values[name] = count;
  });
  return values;
}

std::map<std::string, Metric::Data> metric_values() {
  std::map<std::string, Metric::Data> values;
  all_metrics().for_each([&](const std::string& name, const Metric& sampled) {
    if (Metric::Data data = sampled.data(); data.count != 0) values[name] = std::move(data);
  });
  return values;
}

void clear_counters() {
  all_counters().for_each([](const std::string&, Counter& count) { count = 0; });
}

void clear_metrics() {
  all_metrics().for_each([](const std::string&, Metric& each) { each.clear(); });
}

}  // namespace torch_pjrt
