// What is read from a program that XLA has partitioned, which comes as a serialized
// HloModuleProtoWithConfig.
#pragma once

#include <string>
#include <string_view>

#include "base/sharding.h"

namespace torch_pjrt::pjrt {

// For results of these ranks.
std::vector<Sharding> result_shardings(std::string_view program, const Dims& ranks);

struct AllGather {
  // Of what each device ends up with.
  Dims dims;
  // The name in the location of the op that needed it.
  std::string op;
};
std::vector<AllGather> all_gathers(std::string_view program);

}  // namespace torch_pjrt::pjrt
