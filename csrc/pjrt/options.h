#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

namespace torch_pjrt::pjrt {

using Option = std::variant<bool, int64_t, double, std::string>;
using Options = std::map<std::string, Option>;

// A serialized CompileOptionsProto for one device. `overrides` are keyed by XLA flag name.
std::string encode_compile_options(const Options& overrides);

}  // namespace torch_pjrt::pjrt
