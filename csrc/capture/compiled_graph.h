// A function of tensors that torch.compile has traced. For each signature it is run once, on
// stand-ins without data, and becomes one primitive; a call then only appends that.
#pragma once

#include "capture/graph_plan.h"

namespace torch_pjrt::capture {

class CompiledGraph {
 public:
  // Arguments are xla tensors, 0-d CPU tensors, integers and None. `addresses_storages` says that
  // the function may reach beyond its arguments' own elements, as as_strided can. With
  // `tracks_views`, outputs that are views are known to autograd as such.
  CompiledGraph(size_t argument_count, bool addresses_storages, bool tracks_views);

  // Gives nothing if the caller has to run the function op by op instead.
  std::optional<Values> call(const Values& arguments, const TraceFunction& function);

 private:
  bool addresses_storages_;
  bool tracks_views_;
  WrittenFlags written_;
  Cache<std::shared_ptr<const GraphPlan>> plans_;
  // For each signature without its integers, how many plans it has had.
  Cache<std::shared_ptr<std::atomic<int>>> variants_;
};

}  // namespace torch_pjrt::capture
