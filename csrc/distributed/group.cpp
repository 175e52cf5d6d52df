#include "distributed/group.h"

#include "base/process.h"
#include "base/timeline.h"

namespace torch_pjrt::distributed {

transport::Engine& engine_of(int device) {
  static std::mutex mutex;
  static const NoDestructor<std::map<int, transport::Engine>> engines;
  std::scoped_lock lock(mutex);
  return (*engines)[device];
}

int64_t Group::run(const transport::Collective& collective, const void* input, void* output,
                   transport::Timeout timeout) const {
  const ScopedSpan span(Row::kCollectives, "wait for ", name_of(collective.kind));
  const int64_t number = engine.start(id, collective, input, output);
  engine.finish(id, number, timeout);
  return number;
}

}  // namespace torch_pjrt::distributed
