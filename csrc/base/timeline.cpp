#include "base/timeline.h"

#include <unistd.h>

#include <array>
#include <chrono>
#include <utility>

#include "base/devices.h"

namespace torch_pjrt {

int64_t timeline_now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void add_span(Row row, std::string name, int64_t start) {
  constexpr int32_t kAboveAnyThread = 1 << 22;
  constexpr std::array kTitles = {"", "xla recording", "xla device", "xla collectives"};
  const auto index = static_cast<int32_t>(row);
  const int32_t own_row = kAboveAnyThread + current_device * int32_t{kTitles.size()} + index;
  Listener<Span>::publish({.name = std::move(name),
                           .row = row == Row::kThisThread ? gettid() : own_row,
                           .row_title = kTitles.at(index),
                           .start = start,
                           .duration = timeline_now() - start});
}

}  // namespace torch_pjrt
