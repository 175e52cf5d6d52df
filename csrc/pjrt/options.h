#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "base/type.h"

namespace torch_pjrt::pjrt {

using Option = std::variant<bool, int64_t, double, std::string>;
using Options = std::map<std::string, Option>;

using NamedValue = std::variant<bool, int64_t, double, std::string, Dims>;
using ClientOptions = std::map<std::string, NamedValue>;

// For a program that XLA's partitioner divides.
struct Partitioning {
  // If not empty: the parameters whose shardings it is to choose. It then chooses the results' too.
  std::vector<bool> inferred_parameters;
};

// A serialized CompileOptionsProto for one replica, or else one partition, on each device, given by
// its id in the job. `overrides` are keyed by XLA flag name.
std::string encode_compile_options(const Options& overrides, const Dims& device_ids,
                                   const std::optional<Partitioning>& partitioning = {});

}  // namespace torch_pjrt::pjrt
