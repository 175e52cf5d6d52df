#include "ops/table.h"

#include <sstream>

namespace torch_pjrt::ops {

void Table::add(std::string_view names, const Lower& lower, const Traits& traits) {
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) {
    if (!entries_.try_emplace(name, Lowering{lower, traits}).second) {
      throw std::logic_error(name + " has two lowerings");
    }
  }
}

const Table& lowerings() {
  static const Table* const table = [] {
    auto* all = new Table;  // Never destroyed: the launcher may use it during exit.
    for (auto* add_family : {add_activations,    add_attention, add_convolution, add_ctc,
                             add_distances,      add_embedding, add_fourier,     add_indexing,
                             add_linear_algebra, add_losses,    add_movement,    add_normalization,
                             add_optimizers,     add_pointwise, add_pooling,     add_matmul,
                             add_random,         add_recurrent, add_reductions,  add_resampling,
                             add_sorting,        add_special}) {
      add_family(*all);
    }
    return all;
  }();
  return *table;
}

}  // namespace torch_pjrt::ops
