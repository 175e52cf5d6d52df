// The line of the user's code that caused something. Finding it takes the GIL, so it is done only
// while somebody wants to know, never under a lock, and never on the launcher.
#pragma once

#include <atomic>
#include <compare>
#include <string>

namespace torch_pjrt {

// Sites live for ever. A null one is unknown.
struct Site {
  std::string file;
  int line = 0;
  std::string function;
  // If this line is in an installed package: the user's own, which led to it.
  const Site* caller = nullptr;

  auto operator<=>(const Site&) const = default;
};

const Site* intern_site(Site site);
void set_site_finder(const Site* (*find)());

// Ops and cuts note their sites while one of these lives.
class SiteTracking {
 public:
  SiteTracking() { ++count_; }
  SiteTracking(const SiteTracking&) = delete;
  SiteTracking& operator=(const SiteTracking&) = delete;
  ~SiteTracking() { --count_; }

  static bool is_on() { return count_.load(std::memory_order_relaxed) != 0; }
  static const Site* here() { return is_on() ? find() : nullptr; }

 private:
  static const Site* find();

  static inline std::atomic<int> count_ = 0;
};

// " at train.py:12", or nothing.
std::string at_site(const Site* site);

}  // namespace torch_pjrt
