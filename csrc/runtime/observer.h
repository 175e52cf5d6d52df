#pragma once

#include <functional>
#include <string>

#include "runtime/program.h"

namespace torch_pjrt::runtime {

// Watches what the device does. It is called on the launcher, in order, and must not throw.
class Observer {
 public:
  virtual ~Observer() = default;

  // The cut as it was taken.
  virtual void on_cut(const trace::Cut& cut) = 0;
  // The same cut once it is prepared, unless nothing is left of it. The program has yet to run,
  // and is null if it could not be compiled.
  virtual void on_program(const trace::Cut& cut, const Program* program,
                          const compile::Compiler& compiler) = 0;
  // Only while sites are tracked.
  virtual void on_fallback(const std::string& op, const Site* site) = 0;
};

// Each device has its own.
using ObserverFactory = std::function<std::shared_ptr<Observer>(int device)>;

}  // namespace torch_pjrt::runtime
