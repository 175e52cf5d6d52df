#include "distributed/world_group.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "base/process.h"

namespace torch_pjrt::distributed {
namespace {

const NoDestructor<std::function<std::string()>> kFindWorldGroup;

bool means_all_ranks(const std::string& name) {
  if (!name.empty() && name != "default") return false;
  try {
    c10d::resolve_process_group(name);
    return false;
  } catch (const c10::Error&) {
    return true;
  }
}

// The group is each of these ops' last argument.
void run_on_named_group(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& group = stack->back();
  if (group.isString() && means_all_ranks(group.toStringRef())) {
    group = (*kFindWorldGroup)();
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

}  // namespace

void set_world_group_finder(std::function<std::string()> find) {
  *kFindWorldGroup = std::move(find);
}

TORCH_LIBRARY_IMPL(_c10d_functional, XLA, library) {
  for (const char* name :
       {"all_gather_into_tensor", "all_gather_into_tensor_coalesced", "all_reduce", "all_reduce_",
        "all_reduce_coalesced", "all_reduce_coalesced_", "all_to_all_single", "broadcast",
        "broadcast_", "reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_named_group>());
  }
}

}  // namespace torch_pjrt::distributed
