// A function of tensors that torch.compile has traced. For each signature it is run once, on
// stand-ins without data, and becomes one template; a call then only appends that.
#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "base/words.h"

namespace torch_pjrt::device {

class CompiledGraph {
 public:
  using Values = std::vector<c10::IValue>;
  // Gives nothing if the function failed, or did what a template would not repeat.
  using Trace = std::function<std::optional<Values>(const Values&)>;

  // Arguments are xla tensors, 0-d CPU tensors, integers and None. `addresses_storages` says that
  // the function may reach beyond its arguments' own elements, as as_strided can. With
  // `tracks_views`, outputs that are views are known to autograd as such.
  CompiledGraph(size_t argument_count, bool addresses_storages, bool tracks_views);

  // Gives nothing if the caller has to run the function op by op instead.
  std::optional<Values> call(const Values& arguments, const Trace& trace);

 private:
  struct Layout;
  struct Plan;

  std::optional<Layout> lay_out(const Values& arguments) const;
  std::shared_ptr<const Plan> make_plan(const Values& arguments, const Layout& layout,
                                        const Trace& trace);
  static Values append(const Plan& plan, Layout& layout, const Values& arguments);

  bool addresses_storages_;
  bool tracks_views_;
  // The arguments that the function has been seen to write. Only their aliases matter.
  std::vector<std::atomic<bool>> written_;
  WordCache<std::shared_ptr<const Plan>> plans_;
  // For each signature without its integers, how many plans it has had.
  WordCache<std::shared_ptr<std::atomic<int>>> variants_;
};

}  // namespace torch_pjrt::device
