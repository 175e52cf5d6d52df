#include "base/warnings.h"

#include <mutex>
#include <set>
#include <utility>

#include "base/process.h"

namespace torch_pjrt {
namespace {

struct Warnings {
  std::mutex mutex;
  std::set<std::string> topics;
  std::vector<std::string> waiting;
};

const NoDestructor<Warnings> kWarnings;

}  // namespace

void warn_once(const std::string& topic, const std::string& message) {
  std::scoped_lock lock(kWarnings->mutex);
  if (kWarnings->topics.insert(topic).second) kWarnings->waiting.push_back(message);
}

std::vector<std::string> take_warnings() {
  std::scoped_lock lock(kWarnings->mutex);
  return std::exchange(kWarnings->waiting, {});
}

}  // namespace torch_pjrt
