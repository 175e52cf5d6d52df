// The launcher cannot call Python, so its warnings wait for the next sync or read.
#pragma once

#include <string>
#include <vector>

namespace torch_pjrt {

// Only the first warning on each topic is kept.
void warn_once(const std::string& topic, const std::string& message);
std::vector<std::string> take_warnings();

}  // namespace torch_pjrt
