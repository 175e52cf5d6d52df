// What took how long, for profilers. While none listens, a span costs one load.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/listener.h"

namespace torch_pjrt {

enum class Row : uint8_t { kThisThread, kRecording, kDevice, kCollectives };

struct Span {
  std::string name;
  // A thread's id, or a number that no thread has, and then with a title.
  int32_t row;
  std::string_view row_title;
  // Nanoseconds, since the epoch.
  int64_t start;
  int64_t duration;
};

int64_t timeline_now();
// Publishes a span that ends now.
void add_span(Row row, std::string name, int64_t start);

// A span from its construction to its destruction. The name's parts must last as long.
class ScopedSpan {
 public:
  ScopedSpan(Row row, std::string_view action, std::string_view object = "")
      : row_(row), action_(action), object_(object) {
    if (Listener<Span>::any()) start_ = timeline_now();
  }
  ScopedSpan(const ScopedSpan&) = delete;
  ScopedSpan& operator=(const ScopedSpan&) = delete;
  ~ScopedSpan() {
    if (start_ != 0) add_span(row_, std::string("xla: ").append(action_).append(object_), start_);
  }

 private:
  Row row_;
  std::string_view action_;
  std::string_view object_;
  int64_t start_ = 0;
};

}  // namespace torch_pjrt
