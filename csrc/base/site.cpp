#include "base/site.h"

#include <mutex>
#include <set>
#include <utility>

#include "base/process.h"
#include "base/text.h"

namespace torch_pjrt {
namespace {

std::atomic<const Site* (*)()> finder = nullptr;

}  // namespace

const Site* intern_site(Site site) {
  static std::mutex mutex;
  static const NoDestructor<std::set<Site>> sites;
  std::scoped_lock lock(mutex);
  return &*sites->insert(std::move(site)).first;
}

void set_site_finder(const Site* (*find)()) { finder = find; }

const Site* SiteTracking::find() { return finder != nullptr ? finder.load()() : nullptr; }

std::string at_site(const Site* site) {
  if (site == nullptr) return "";
  std::string place = str_cat(" at ", site->file, ':', site->line);
  if (site->caller == nullptr) return place;
  return str_cat(place, " (called from ", site->caller->file, ':', site->caller->line, ')');
}

}  // namespace torch_pjrt
