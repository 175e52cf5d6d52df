#pragma once

#include <deque>
#include <memory>

#include "base/type.h"

namespace torch_pjrt::transport {

// A part of a collective, which begins when the one before is complete. No call blocks.
class Step {
 public:
  virtual ~Step() = default;

  // Moves what can be moved now, and says whether anything was. Throws if a peer disagrees.
  virtual bool advance() = 0;
  virtual bool is_complete() const = 0;
  // The peers that it is waiting for.
  virtual Dims needed() const = 0;
};

using Steps = std::deque<std::unique_ptr<Step>>;

}  // namespace torch_pjrt::transport
