// A prepared cut, in the formats of XLA_SAVE_TENSORS_FMT. All four take `//` comments.
#pragma once

#include <string>

#include "graph/program.h"

namespace torch_pjrt::debug {

// `format` is text, dot, stablehlo or hlo. The last costs a compilation, as the plugin writes it.
std::string graph_text(const std::string& format, const graph::Cut& cut,
                       const graph::ScalarPlan& plan, const pjrt::Client& client,
                       const graph::CompileOptions& options);

}  // namespace torch_pjrt::debug
