#pragma once

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "base/process.h"

namespace torch_pjrt {

// Collects the items that any thread publishes while it listens. There may be several at a time.
template <typename Item>
class Listener {
 public:
  Listener() {
    std::scoped_lock lock(all().mutex);
    all().listeners.push_back(this);
    ++count_;
  }
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() { finish(); }

  // Stops listening.
  std::vector<Item> finish() {
    if (is_forked_child()) return {};
    std::scoped_lock lock(all().mutex);
    count_ -= static_cast<int>(std::erase(all().listeners, this));
    return std::exchange(items_, {});
  }

  static bool any() { return count_.load(std::memory_order_relaxed) != 0 && !is_forked_child(); }

  static void publish(const Item& item) {
    if (!any()) return;
    std::scoped_lock lock(all().mutex);
    for (Listener* listener : all().listeners) listener->items_.push_back(item);
  }

 private:
  struct All {
    std::mutex mutex;
    std::vector<Listener*> listeners;
  };
  static All& all() {
    static const NoDestructor<All> listeners;
    return *listeners;
  }

  static inline std::atomic<int> count_ = 0;
  std::vector<Item> items_;
};

}  // namespace torch_pjrt
