#pragma once

#include "runtime/interpreter.h"

namespace torch_pjrt::interpret {

runtime::InterpreterHooks hooks();

}  // namespace torch_pjrt::interpret
