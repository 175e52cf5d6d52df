// CHLO's ops in plain StableHLO, for programs that are exported. XLA expands them itself, and
// better, but other consumers of StableHLO need not know them.
#pragma once

#include "hlo/builder.h"

namespace torch_pjrt::hlo {

// `name` includes the dialect. The operands are real floats of one type.
Op expand_chlo(std::string_view name, const Ops& operands);
Ops expand_top_k(Op x, int64_t k);

}  // namespace torch_pjrt::hlo
