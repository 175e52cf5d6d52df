// PyTorch/XLA ignores the group that a functional collective names, so its users pass "default" or
// "" without making one. On xla tensors those names mean all ranks, unless a group has the name.
#pragma once

#include <functional>
#include <string>

namespace torch_pjrt::distributed {

// `find` gives the name of a group of all ranks, which it makes if need be.
void set_world_group_finder(std::function<std::string()> find);

}  // namespace torch_pjrt::distributed
