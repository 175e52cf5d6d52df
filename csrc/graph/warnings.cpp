#include "graph/warnings.h"

#include <mutex>
#include <set>
#include <utility>

#include "base/process.h"

namespace torch_pjrt::graph {
namespace {

struct Warnings {
  std::mutex mutex;
  std::set<std::string> topics;
  std::vector<std::string> waiting;
};

}  // namespace

void warn_once(const std::string& topic, const std::string& message) {
  auto& warnings = immortal<Warnings>();
  std::scoped_lock lock(warnings.mutex);
  if (warnings.topics.insert(topic).second) warnings.waiting.push_back(message);
}

std::vector<std::string> take_warnings() {
  auto& warnings = immortal<Warnings>();
  std::scoped_lock lock(warnings.mutex);
  return std::exchange(warnings.waiting, {});
}

}  // namespace torch_pjrt::graph
