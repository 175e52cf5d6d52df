#include "graph/site.h"

#include <mutex>
#include <set>
#include <utility>

#include "base/process.h"
#include "base/text.h"

namespace torch_pjrt::graph {
namespace {

std::atomic<const Site* (*)()> finder = nullptr;

}  // namespace

const Site* intern(Site site) {
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  return &*immortal<std::set<Site>>().insert(std::move(site)).first;
}

void set_site_finder(const Site* (*find)()) { finder = find; }

const Site* SiteTracking::find() { return finder != nullptr ? finder.load()() : nullptr; }

std::string at(const Site* site) {
  if (site == nullptr) return "";
  std::string place = cat(" at ", site->file, ':', site->line);
  if (site->caller == nullptr) return place;
  return cat(place, " (called from ", site->caller->file, ':', site->caller->line, ')');
}

}  // namespace torch_pjrt::graph
