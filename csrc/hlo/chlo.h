// CHLO's ops in plain StableHLO, for programs that are exported. XLA expands them itself, and
// better, but other consumers of StableHLO need not know them.
#pragma once

#include "hlo/builder.h"

namespace torch_pjrt::hlo {

// Plain StableHLO for any compiler.
Target portable_target();

}  // namespace torch_pjrt::hlo
