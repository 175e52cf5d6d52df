// A computation in the formats of XLA_SAVE_TENSORS_FMT. All four take `//` comments.
#pragma once

#include <string>

#include "compile/options.h"
#include "ir/computation.h"

namespace torch_pjrt::debug {

// `format` is text, dot, stablehlo or hlo. The last costs a compilation, as the plugin writes it.
std::string graph_text(const std::string& format, const ir::Computation& computation,
                       const pjrt::Client& client, const compile::CompileOptions& options);

}  // namespace torch_pjrt::debug
